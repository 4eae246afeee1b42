"""Settings to runs, runs to blocks, blocks to compiled chunks, and the host loop around them."""
