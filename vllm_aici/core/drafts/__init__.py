"""Drafts: guesses at a sequence's next tokens, which a back end checks in one forward pass.

The model draws a token after each draft token, under the mask and with the noise that it would have
had anyway. Its draws are kept up to the first that differs from the draft. So a draft decides only
how many tokens a pass yields, and never which.
"""
