"""Control of the compiler: regions, options, torch.compile, explanations and export."""
