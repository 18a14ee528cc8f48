"""A unittest suite that calls ``spawn`` as it would with torch.multiprocessing, with no marker or fixture."""

import sys
import unittest

import pytest_mpharness as mp


def train(rank, epochs):
    if epochs < 0:
        sys.exit(2)
    return rank * epochs


class TestTraining(unittest.TestCase):
    def test_all_ranks_train(self):
        self.assertEqual(mp.spawn(train, args=(5,), nprocs=2).results, [0, 5])

    def test_bad_input_is_an_exit_code(self):
        with self.assertRaisesRegex(mp.ProcessExitedException, r"process 0 terminated with exit code 2$"):
            mp.spawn(train, args=(-1,))
