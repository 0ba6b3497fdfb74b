package main

// Cobra's own suggestions take several lines and cover no flags, and a failure here prints one line.

import (
	"errors"
	"fmt"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// maxTypo is the most edits by which a name may differ from the one that is suggested for it.
const maxTypo = 3

// nearest returns "" if no name is close. It lets at most half of the word change, since all short words are close.
func nearest(word string, names []string) (best string) {
	least := min(maxTypo, len(word)/2) + 1
	for _, name := range names {
		if distance := levenshtein.ComputeDistance(strings.ToLower(word), name); name != word && distance < least {
			best, least = name, distance
		}
	}
	return best
}

func flagNames(flags *pflag.FlagSet) (names []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names = append(names, flag.Name)
		}
	})
	return names
}

// noCommand checks the arguments of a command that only holds others.
func noCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return nil
	}
	var names []string
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			names = append(names, sub.Name())
		}
	}
	if name := nearest(args[0], names); name != "" {
		return fmt.Errorf("unknown command %q: did you mean `%s %s`?", args[0], cmd.CommandPath(), name)
	}
	return fmt.Errorf("unknown command %q: `%s --help` lists the commands", args[0], cmd.CommandPath())
}

func showHelp(cmd *cobra.Command, _ []string) error { return cmd.Help() }

func explainFlag(cmd *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	if cmd.HasSubCommands() && cmd.Flags().NArg() > 0 { // the flag is that of a command that was mistyped
		return noCommand(cmd, cmd.Flags().Args())
	}
	typed := "--" + unknown.GetSpecifiedName()
	if short := unknown.GetSpecifiedShortnames(); short != "" {
		typed, _, _ = strings.Cut("-"+short, "=")
	}
	if name := nearest(strings.TrimPrefix(typed, "--"), flagNames(cmd.Flags())); name != "" {
		return fmt.Errorf("unknown flag %s: did you mean --%s?", typed, name)
	}
	return fmt.Errorf("unknown flag %s: `%s --help` lists the flags", typed, cmd.CommandPath())
}
