"""The accuracy tasks: their inputs, their scores, and what two results add up to."""
