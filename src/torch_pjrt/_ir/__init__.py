"""The intermediate representation: graphs, their nodes' plans, and the views that those read. All of it is frozen."""
