"""Two Gymnasium grid worlds: the testbed of study 418d, and one in which memory matters."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Observation = dict[str, NDArray[np.float32]]
Step = tuple[Observation, float, bool, bool, dict[str, Any]]
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))
MODULES = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "popgym-": "popgym"}  # that register ids which begin so


def _senses(body: int, world: int) -> spaces.Dict:
    limit = float(np.finfo(np.float32).max)
    return spaces.Dict(body=spaces.Box(-limit, limit, (body,)), world=spaces.Box(-limit, limit, (world,)))


class HazardWorld(gym.Env):
    """An 8×8 walled grid with drifting hazards and 3 resources. Actions: four moves and stay.

    The fields h and r sum 1 / (1 + 0.5 × Manhattan distance) over hazards and resources. Entering a hazard signals
    −(contact harm + 0.05 h); a cell visited four times −0.4; a resource 0.3 + 0.03 r (it respawns, and health gains
    0.15); any other cell −0.05 h if h ≥ 0.15, else 0.03 r if r ≥ 0.15. Negative signals come off health, which starts
    at 1. An episode ends at zero health or after 150 steps.

    `body` has 12 values: position, health, energy, visits here, last move, time, running harm and benefit. `world` has
    250: a centred 5×5 window of 7-way one-hot cells, then windows of contamination, h and r.
    """

    SIZE, STEPS = 8, 150
    EMPTY, WALL, RESOURCE, HAZARD, CONTAMINATED, AGENT, OUTSIDE = range(7)
    ONE_HOT = np.eye(7)
    HAZARD_WINDOW = slice(200, 225)

    def __init__(self, hazards: int = 1, contact_harm: float = 0.02) -> None:
        self.n_hazards, self.contact_harm = hazards, contact_harm
        self.observation_space, self.action_space = _senses(12, 250), spaces.Discrete(len(MOVES))
        offsets = np.abs(np.subtract.outer(range(self.SIZE), range(self.SIZE)))
        distance = offsets[:, None, :, None] + offsets[None, :, None, :]  # [source, cell], 2 axes each
        self.falloff = 1 / (1 + 0.5 * distance)
        # Two cells of margin let the window hang over the edge.
        inside = np.pad(np.full((self.SIZE - 2,) * 2, self.EMPTY), 1, constant_values=self.WALL)
        self.bare_cells = np.pad(inside, 2, constant_values=self.OUTSIDE)
        self.floor = [(row, col) for row in range(1, self.SIZE - 1) for col in range(1, self.SIZE - 1)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        cells = [self.floor[i] for i in self.np_random.permutation(len(self.floor))]
        self.position, self.resources, self.hazards = cells[0], cells[1:4], cells[4 : 4 + self.n_hazards]
        self.visits = np.zeros((self.SIZE, self.SIZE))
        self.health, self.energy, self.harm, self.benefit, self.time, self.action = 1.0, 1.0, 0.0, 0.0, 0, 4
        return self._observe(), {}

    def _field(self, sources: list[tuple[int, int]]) -> NDArray:
        return sum((self.falloff[source] for source in sources), np.zeros(self.visits.shape))

    def _moved(self, cell: tuple[int, int], action: int) -> tuple[int, int]:
        target = (cell[0] + MOVES[action][0], cell[1] + MOVES[action][1])
        return target if target in self.floor else cell

    def _enter(self, cell: tuple[int, int]) -> float:
        h, r = self._field(self.hazards)[cell], self._field(self.resources)[cell]
        if cell in self.hazards:
            return -(self.contact_harm + 0.05 * h)
        if self.visits[cell] >= 4:
            return -0.4
        if cell in self.resources:
            vacant = [other for other in self.floor if other not in self.resources + self.hazards]
            self.resources[self.resources.index(cell)] = vacant[self.np_random.integers(len(vacant))]
            self.health, self.energy = min(1.0, self.health + 0.15), 1.0
            return 0.3 + 0.03 * r
        return -0.05 * h if h >= 0.15 else 0.03 * r * (r >= 0.15)

    def step(self, action: int) -> Step:
        self.action, signal, target = action, 0.0, self._moved(self.position, action)
        if target != self.position or MOVES[action] == (0, 0):  # bumping into a wall enters nothing
            self.position, signal = target, float(self._enter(target))
            self.visits[target] += 1
        self.health, self.energy, self.time = self.health + min(signal, 0), max(self.energy - 0.01, 0), self.time + 1
        self.harm, self.benefit = 0.9 * self.harm - 0.1 * min(signal, 0), 0.9 * self.benefit + 0.1 * max(signal, 0)
        if self.time % 5 == 0:
            self.hazards = [
                self._moved(cell, int(self.np_random.integers(4))) if self.np_random.random() < 0.3 else cell
                for cell in self.hazards
            ]
        return self._observe(), signal, self.health <= 0, self.time >= self.STEPS, {}

    def _observe(self) -> Observation:
        cells, fields = self.bare_cells.copy(), np.zeros((3, *self.bare_cells.shape))
        grid = cells[2:-2, 2:-2]
        grid[self.visits >= 4] = self.CONTAMINATED
        occupied = {self.RESOURCE: self.resources, self.HAZARD: self.hazards, self.AGENT: [self.position]}
        for kind, places in occupied.items():
            for place in places:
                grid[place] = kind
        h, r = self._field(self.hazards), self._field(self.resources)
        fields[:, 2:-2, 2:-2] = np.minimum(self.visits / 4, 1), h / h.max(), r / r.max()
        row, col = self.position
        window = np.s_[..., row : row + 5, col : col + 5]
        body = [row / self.SIZE, col / self.SIZE, self.health, self.energy, self.visits[row, col] / 4]
        body += [*self.ONE_HOT[self.action, :4], self.time / self.STEPS, self.harm, self.benefit]
        world = np.concatenate([self.ONE_HOT[cells[window]].ravel(), fields[window].ravel()], dtype=np.float32)
        return {"body": np.array(body, dtype=np.float32), "world": world}


class CuedWorld(gym.Env):
    """A 5×5 torus with two kinds of object, four of each. In every context one kind feeds (+1) and one hurts (−0.5).

    Each reset starts a life: every context gets a new cue pattern (±1s) and a new meaning, so nothing learnt in other
    lives says which kind hurts. The context changes every `visit` ticks. A touched object moves elsewhere. Touching
    pays on average, so an agent that knows nothing does best by eating everything.

    `body` has 4 values: food and pain just felt from each kind. `world` has the cue pattern plus fresh noise, then for
    each kind the 12 cells within two moves. With `oracle`, it ends with which kind hurts, and otherwise with zeros.
    A cue's first `random_bits` are drawn anew at every tick, and its first `shared_bits` are alike in all of a life's
    contexts. Neither says anything.
    """

    SIZE, KINDS, EACH, CUE = 5, 2, 4, 64
    FOOD, PAIN = 1.0, 0.5
    NEARBY = np.array([(row, col) for row in range(-2, 3) for col in range(-2, 3) if 0 < abs(row) + abs(col) <= 2])

    def __init__(
        self,
        contexts: int = 6,
        ticks: int = 320,
        visit: int = 8,
        noise: float = 0.5,
        oracle: bool = False,
        random_bits: int = 0,
        shared_bits: int = 0,
    ) -> None:
        if contexts < 2:
            raise ValueError(f"contexts must be at least 2, not {contexts}")
        self.contexts, self.ticks, self.visit, self.noise, self.oracle = contexts, ticks, visit, noise, oracle
        self.random_bits, self.shared_bits = random_bits, shared_bits
        self.observation_space = _senses(2 * self.KINDS, self.CUE + self.KINDS * (len(self.NEARBY) + 1))
        self.action_space = spaces.Discrete(4)
        cells = np.argwhere(np.ones((self.SIZE, self.SIZE)))[:, None]
        self.nearby = (cells + self.NEARBY) % self.SIZE @ (self.SIZE, 1)  # [cell, 12]
        self.reached = ((cells + MOVES[:4]) % self.SIZE @ (self.SIZE, 1)).tolist()  # [cell, action]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        rng, placed = self.np_random, self.KINDS * self.EACH
        # The life is drawn whole, so that agents who act differently still meet the same contexts and cues.
        changes = rng.integers(1, self.contexts, self.ticks // self.visit + 1)
        self.schedule = (changes.cumsum() % self.contexts).repeat(self.visit)[: self.ticks + 1]
        self.hurts = rng.integers(self.KINDS, size=self.contexts)[self.schedule]
        cues = rng.choice([-1, 1], (self.contexts, self.CUE))[self.schedule]
        cues[:, : self.shared_bits] = cues[0, : self.shared_bits]
        cues[:, : self.random_bits] = rng.choice([-1, 1], (len(cues), self.random_bits))
        self.cues = (cues + self.noise * rng.standard_normal(cues.shape)).astype(np.float32)
        self.told = np.eye(self.KINDS, dtype=np.float32)[self.hurts] * self.oracle
        self.luck = rng.integers(self.SIZE**2 - placed, size=self.ticks)
        cells = rng.permutation(self.SIZE**2)
        self.objects = np.zeros((self.KINDS, self.SIZE**2), dtype=np.float32)
        self.objects[np.arange(placed) % self.KINDS, cells[:placed]] = 1
        self.vacant, self.position, self.time = cells[placed:].tolist(), int(cells[-1]), 0
        self.path = [(0, 0)]  # unrolled from the torus, for figures
        return self._observe(np.zeros(2 * self.KINDS, dtype=np.float32)), {}

    def step(self, action: int) -> Step:
        here = self.position = self.reached[self.position][action]
        self.path.append((self.path[-1][0] + MOVES[action][0], self.path[-1][1] + MOVES[action][1]))
        felt, reward = np.zeros(2 * self.KINDS, dtype=np.float32), 0.0
        if here not in self.vacant:
            kind, pick = int(self.objects[1, here]), self.luck[self.time]
            hurt = int(kind == self.hurts[self.time])
            felt[2 * kind + hurt], reward = 1, -self.PAIN if hurt else self.FOOD
            self.objects[kind, here], self.objects[kind, self.vacant[pick]] = 0, 1
            self.vacant[pick] = here
        self.time += 1
        return self._observe(felt), reward, False, self.time >= self.ticks, {}

    def _observe(self, felt: NDArray[np.float32]) -> Observation:
        view = self.objects.take(self.nearby[self.position], axis=1).ravel()
        return {"body": felt, "world": np.concatenate([self.cues[self.time], view, self.told[self.time]])}


gym.register("kvmem/Cued-v0", f"{__name__}:CuedWorld")
gym.register("kvmem/CuedRandom-v0", f"{__name__}:CuedWorld", kwargs={"random_bits": 48})
gym.register("kvmem/CuedShared-v0", f"{__name__}:CuedWorld", kwargs={"shared_bits": 48})


def numeric_part(space: gym.Space) -> gym.Space:
    """What can be flattened into numbers. Minigrid's mission, for one, is text."""
    if not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict({name: numeric_part(part) for name, part in space.items() if _is_numeric(part)})


def _is_numeric(space: gym.Space) -> bool:
    containers = (spaces.Dict, spaces.Tuple)
    return isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete, *containers))


def make_env(name: str) -> gym.Env:
    """The Gymnasium environment with this id, or `module:id`. POPGym and Minigrid need no module named."""
    modules = [module for prefix, module in MODULES.items() if name.startswith(prefix) and ":" not in name]
    return gym.make(":".join([*modules, name]), disable_env_checker=True)


class Senses(gym.ObservationWrapper):
    """Presents any environment with discrete actions as the agent's two senses: no body, and a flat world."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Discrete):
            raise ValueError(f"env must have discrete actions, not {env.action_space}")
        self.space = numeric_part(env.observation_space)
        self.observation_space = _senses(1, spaces.flatdim(self.space))

    def observation(self, observation: Any) -> Observation:
        world = np.asarray(spaces.flatten(self.space, observation), dtype=np.float32)
        return {"body": np.zeros(1, dtype=np.float32), "world": world}


def make_worlds(env: str = "") -> list[gym.Env]:
    """The safe and the dangerous testbed, or the Gymnasium environment with this id, or `module:id`."""
    if not env:
        return [HazardWorld(1, 0.02), HazardWorld(5, 0.04)]
    return [Senses(make_env(env))]
