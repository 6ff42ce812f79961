from tvlt_fast.cli.train import command
from tvlt_fast.recipes.recipe import fields_of
from tvlt_fast.tasks import TASKS


def test_a_flag_takes_the_choices_of_every_task_that_has_its_field():
    flags = {parameter.name: parameter for parameter in command.params}
    for name, task in TASKS.items():
        for field in fields_of(name, task.models[0]).values():
            if field.metadata["choices"]:
                assert set(field.metadata["choices"]) <= set(flags[field.name].type.choices), (name, field.name)
