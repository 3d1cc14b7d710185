"""Makes the files of `nnrepro bundle`: a verified script, an issue text and an archive, to hand upstream."""
