"""What a sequence needs beyond one token under a mask."""
