"""Carries data between the controller and the ranks of a rank test.

Each module handles one kind of data, such as fixture values, log records or warnings. It defines the message,
and usually also the code that sends it and the code that receives it.

Runs in: the controller and the ranks of a rank test.
May import: the modules of ``_plugin``, and whatever those may import.
"""
