"""Starts ranks through the option ``launcher``: an engine such as ``mpiexec`` or ``srun`` places them.

    controller -- relay -- (network) -- agent -- rank

The *launcher* is the user's command line, and the *engine* is the program that it runs. The engine starts an
agent for each rank, and each agent connects to the relay. The supervisor sees an ordinary channel, stack pipe
and output files for each rank, and a ``RemoteProcess`` in place of a child.

Runs in: the controller, except for ``agent_script`` and ``host_tasks``.
"""
