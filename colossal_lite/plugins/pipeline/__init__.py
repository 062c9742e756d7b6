"""Each rank holds a run of the blocks, and sends the next one its activations."""
