"""From a model, its data and options to a checked `Task`, and from that to `Estimates`."""
