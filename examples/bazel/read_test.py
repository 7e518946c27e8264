"""Reads the dataset that the build recorded. Its folder is the first argument."""

import sys
import unittest

from policy import push_back

import rwrl_data as rd


class ReadTest(unittest.TestCase):
    def setUp(self):
        self.episodes = rd.load(sys.argv[1])

    def test_the_rule_s_attributes_shape_the_dataset(self):
        self.assertEqual(len(self.episodes), 4)
        transitions = rd.transitions(self.episodes)
        self.assertEqual(len(transitions), 4 * 50)
        self.assertIn("constraints", next(rd.batches(transitions, 8)).observation)

    def test_the_actions_are_the_policy_s(self):
        batch = next(rd.batches(rd.transitions(self.episodes), 64))
        expected = [push_back({"velocity": row}) for row in batch.observation["velocity"]]
        self.assertEqual(batch.action.tolist(), expected)

    def test_the_dataset_knows_its_environment(self):
        self.assertIn("constraints", rd.environment_for(sys.argv[1]).observation_spec())


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
