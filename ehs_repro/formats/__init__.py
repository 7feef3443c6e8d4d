"""What the parts say to each other. `cases` and `results`, which are public, are a level up."""
