"""`nnrepro hunt`: draws neighbours of corpus entries, and reduces the new failures among them."""
