"""Finds and runs one pytest item inside a rank.

Runs in: a rank or the fork server. The controller creates the job and the locator that it sends to them.
May import: ``integrations``, and everything that ``integrations`` may import.
"""
