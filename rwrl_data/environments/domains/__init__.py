"""The five domains. None of these modules imports the simulator until it is used."""

from rwrl_data.environments.domains import cartpole, humanoid, manipulator, quadruped, walker

DOMAINS = {x.DOMAIN.name: x.DOMAIN for x in (cartpole, walker, quadruped, humanoid, manipulator)}
