"""Reads the text of a program that XLA has compiled for a GPU."""

import math
import re
from dataclasses import dataclass

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
_COLLECTIVE = re.compile("all-gather|all-reduce|reduce-scatter")
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency", "opt-barrier"}


@dataclass(frozen=True)
class Instruction:
    name: str
    type: str  # such as "f32[4,8]{1,0}"
    opcode: str
    operands: tuple[str, ...]
    attributes: str

    def __str__(self):
        source = "".join(re.findall(r'op_name="(.*?)"', self.attributes))
        return f"{self.name} = {self.type} {self.opcode} {self.target} {source}"

    @property
    def dtype(self):
        return self.type.lstrip("(").partition("[")[0]

    @property
    def elements(self):
        return math.prod(map(int, re.findall(r"\d+", self.type.partition("[")[2].partition("]")[0])))

    @property
    def target(self):
        return "".join(re.findall(r'custom_call_target="(.*?)"', self.attributes))

    def callee(self, role):
        return re.search(rf"\b{role}=%([\w.-]+)", self.attributes)[1]


class Module:
    def __init__(self, compiled):
        self.text, self.computations, self.by_name = compiled.as_text(), {}, {}
        for line in self.text.splitlines():
            if header := _HEADER.fullmatch(line):
                body = self.computations.setdefault("entry" if header[1] else header[2], [])
            elif found := _INSTRUCTION.fullmatch(line):
                operands = tuple(re.findall(r"%([\w.-]+)", found[4]))
                body.append(Instruction(found[1], found[2], found[3], operands, found[5] or ""))
                self.by_name[found[1]] = body[-1]

    def find(self, *opcodes):
        """Return all such instructions, those inside kernels too."""
        return [each for each in self.by_name.values() if each.opcode in opcodes]

    def kernels(self, computation="entry"):
        """Return what one run launches. A loop's count must be known."""
        launched = []
        for each in self.computations[computation]:
            if each.opcode == "while":
                launched += self.kernels(each.callee("body")) * _trip_count(each)
            elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
                launched.append(each)
        return launched

    def waits(self):
        """Return the instructions at which the host waits for the device, to learn what to launch next."""
        return self.find("conditional") + [each for each in self.find("while") if _trip_count(each) is None]

    def products(self):
        """Return the dtypes of each matrix product's or convolution's two operands."""
        libraries = [each for each in self.find("custom-call") if re.match(r"__cublas|__cudnn\$conv", each.target)]
        products = libraries + self.find("dot", "convolution")
        return {each: [self.by_name[name].dtype for name in each.operands[:2]] for each in products}

    def transfers(self):
        """Return, for each collective in the order of their starts, its kind and the products that run meanwhile."""
        entry, products, found = self.computations["entry"], {*self.products(), *self.attention_calls()}, []
        ends = {each.operands[0]: place for place, each in enumerate(entry) if each.opcode.endswith("-done")}

        def with_parts(each):
            return [each, *(self.computations[each.callee("calls")] if "calls=" in each.attributes else ())]

        for place, each in enumerate(entry):
            if kind := next(filter(None, (_COLLECTIVE.match(part.opcode) for part in with_parts(each))), None):
                is_async = each.name in ends and '"is_sync":true' not in each.attributes
                meanwhile = entry[place + 1 : ends[each.name]] if is_async else []
                if not each.opcode.endswith("-done"):
                    found.append((kind[0], sum(not products.isdisjoint(with_parts(other)) for other in meanwhile)))
        return found

    def attention_calls(self):
        return [each for each in self.find("custom-call") if each.target.startswith("__cudnn$fmha")]

    def doubles(self):
        return [each for each in self.by_name.values() if re.search(r"\b(f64|c128)\[", each.type)]

    def donated(self):
        """Return the parameters whose buffers a result takes over."""
        aliases = "".join(re.findall(r"input_output_alias=\{.*?\) \}", self.text))
        numbers = set(re.findall(r": \((\d+),", aliases))
        pattern = r"%(\S+) = \S+ parameter\((\d+)\)"
        entry = self.text[self.text.index("\nENTRY ") :]
        return [self.by_name[name] for name, number in re.findall(pattern, entry) if number in numbers]

    def updates_in_place(self, kernel):
        """Return whether the kernel's result is its operand, with a part written over."""
        parts = self.computations[kernel.callee("calls")] if kernel.opcode == "fusion" else [kernel]
        return [part for part in parts if part.opcode != "bitcast"][-1].opcode in ("dynamic-update-slice", "scatter")

    def copies(self):
        """Return the kernels that only duplicate a buffer, in the layout that it has."""

        def is_copy(each):
            if each.opcode == "fusion":
                inner = {part.opcode for part in self.computations[each.callee("calls")]}
                return inner - _NO_KERNEL == {"copy"}
            return each.opcode == "copy"

        return [each for each in self.kernels() if is_copy(each)]


def _trip_count(loop):
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return found and int(found[1])
