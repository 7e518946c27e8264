import lxml.html
import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.core.display import number
from tests import support

MARKUP = "<img src=x>\"'&amp;$x$</td>"


def parsed(episodes):
    return lxml.html.fromstring(episodes._repr_html_().encode().decode())


def rows(episodes):
    return [[cell.text_content() for cell in row] for row in parsed(episodes).iter("tr")]


def test_it_shows_sizes_returns_the_spec_and_each_episode():
    episodes = support.counters(4, 2)
    assert "2 episodes, 6 transitions" in parsed(episodes).text_content()
    found = rows(episodes)
    assert ["length", "2", "3", "3", "4"] in found
    assert ["observation:x", "float32[1]"] in found
    assert ["0", "4", "7", "truncated", ""] in found


def test_notebooks_find_it():
    episodes = support.counters(3)
    assert episodes._repr_html_().startswith("<div")


def test_users_text_stays_text():
    episode = rd.Episode({MARKUP: [0.0, 1.0]}, [0], [1], [1], info={MARKUP: MARKUP})
    episodes = rd.Episodes.from_episodes([episode], metadata={MARKUP: MARKUP, "odd": "\0\udc80"})
    assert not list(parsed(episodes).iter("img"))
    assert [MARKUP, MARKUP] in rows(episodes)
    assert [f"observation:{MARKUP}", "float64[]"] in rows(episodes)
    assert ["odd", r"\x00\udc80"] in rows(episodes)


def test_its_size_is_bounded():
    observation = {f"leaf{n}": [0, 1] for n in range(200)}
    episode = rd.Episode(observation, [0], [1], [1], info={"note": "x" * 10_000})
    episodes = rd.Episodes.from_episodes([episode] * 100)
    assert len(episodes._repr_html_()) < 15_000
    assert ["and 163 more"] in rows(episodes)
    assert rows(episodes)[-1][0] == "99"


def test_returns_that_are_not_finite_are_counted_apart():
    rewards = [[1, 2], [np.nan, 0], [np.inf, -np.inf]]
    episodes = rd.Episodes.from_episodes(support.counter(0, 2, reward=x) for x in rewards)
    assert ["return (without 2 not finite)", "3", "3", "3", "3"] in rows(episodes)
    assert ["return (without 2 not finite)", "–", "–", "–", "–"] in rows(episodes[1:])


def test_no_episodes_still_have_a_spec():
    assert ["action", "float32[1]"] in rows(support.counters(3)[:0])


def test_it_loads_no_plotting_library():
    code = "import sys, rwrl_data.core.display; print('matplotlib' in sys.modules)"
    assert support.run_python(code) == "False"


@pytest.mark.parametrize(
    ("value", "shown"), [(-0.0, "0"), (0.123456, "0.1235"), (123456.7, "123,457"), (1e30, "1e+30")]
)
def test_numbers(value, shown):
    assert number(value) == shown
