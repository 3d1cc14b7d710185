"""What `nnrepro capture` puts into the user's interpreter, which may be Python 3.8 and lack nnrepro."""
