"""`mte recipes`"""

from typing import Annotated

import typer


def command(
    name: Annotated[str | None, typer.Argument(help="Print this recipe with every key.")] = None,
) -> None:
    """List the shipped recipes, or print one in full."""
    if name is None:
        from mte.recipe.catalogue import describe, shipped_recipes

        recipes = shipped_recipes()
        for recipe, path in recipes.items():
            print(f"{recipe:<{max(map(len, recipes))}}  {describe(path)}")
        return

    from mte.core.overrides import to_yaml
    from mte.recipe.loading import load_recipe, recipe_values

    print(to_yaml(recipe_values(load_recipe(name))), end="")
