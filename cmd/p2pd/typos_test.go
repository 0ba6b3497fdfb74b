package main

import (
	"strings"
	"testing"

	. "p2pd/internal/testbed"
)

func TestATypoGetsASuggestionInOneLine(t *testing.T) {
	for line, want := range map[string]string{
		"stauts":             "did you mean `p2pd status`?",
		"receive x --from a": "did you mean `p2pd recv`?",
		"profile stari":      "did you mean `p2pd profile start`?",
		"store rm":           "`p2pd store --help` lists the commands",
		"status --jsno":      "unknown flag --jsno: did you mean --json?",
		"serve -name=a":      "unknown flag -name: did you mean --name?",
		"status -x":          "`p2pd status --help` lists the flags",
	} {
		_, err := p2pd(t, strings.Fields(line)...)
		if Fails(t, err, nil, want); strings.Count(err.Error(), "\n") != 1 {
			t.Errorf("%q is not one line", err)
		}
	}
}
