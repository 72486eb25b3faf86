"""Separates the wrapper's own arguments from those of the command that it runs."""

import click


class WrappingCommand(click.Command):
    """A subcommand that runs a program. As with flock, all words after the program are its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, click.Option)]
        takes_value = {name: not each.is_flag for each in options for name in each.opts}
        own_words, index = len(self.params) - len(options) - 1, 0
        while index < len(args) and args[index] != "--":
            if args[index].startswith("-"):
                index += 1 + takes_value.get(args[index], False)
            elif own_words:
                own_words, index = own_words - 1, index + 1
            else:
                for name in {word.partition("=")[0] for word in args[index:]} & takes_value.keys():
                    raise click.UsageError(
                        f"{name} could be meant for {ctx.info_name} or for {args[index]!r}."
                        " Write -- before the command.",
                        ctx,
                    )
                args = [*args[:index], "--", *args[index:]]
        return super().parse_args(ctx, args)
