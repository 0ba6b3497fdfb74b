package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
)

// filePath is a flag that expands ~, which no shell does in a configuration file or after an equals sign.
type filePath string

func declarePath(flags *pflag.FlagSet, target *string, name, usage string) {
	flags.Var((*filePath)(target), name, usage)
}

func (p *filePath) Set(text string) error {
	switch first, _, _ := strings.Cut(text, "/"); {
	case first == "~":
		home, err := os.UserHomeDir()
		if err != nil {
			return err
		}
		text = filepath.Join(home, text[1:])
	case strings.HasPrefix(first, "~"), strings.HasPrefix(first, "$"): // or serve would make a folder of that name
		return errors.New("only ~/ is expanded: write the path in full")
	}
	*p = filePath(text)
	return nil
}

func (p *filePath) String() string { return string(*p) }
func (p *filePath) Type() string   { return "path" }

// startAt makes a relative path start at folder. The name of an abstract socket is no path.
func (p *filePath) startAt(folder string) {
	if text := string(*p); text != "" && !filepath.IsAbs(text) && !strings.HasPrefix(text, "@") {
		*p = filePath(filepath.Join(folder, text))
	}
}
