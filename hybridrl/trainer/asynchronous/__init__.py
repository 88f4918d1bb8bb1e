"""Generation and training that overlap, in one program or in several."""
