"""Finding plugins, and what they supply: operators, platforms and slots."""
