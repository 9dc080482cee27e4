"""Work that is done once and kept, and what an edit means for it."""
