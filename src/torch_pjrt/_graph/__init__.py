"""What was recorded, as immutable data: graphs, their nodes' plans, and the views that those read."""
