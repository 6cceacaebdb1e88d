"""The format of captured requests, and their readers. `everytoken.capture` records them."""
