package main

import (
	"slices"
	"testing"

	"github.com/spf13/pflag"

	. "p2pd/internal/testbed"
)

func TestListsAsPeopleWriteThem(t *testing.T) {
	want := []string{"a", "b:1", "[::1]:2", "::1"}
	for _, text := range []string{"a,b:1,[::1]:2,::1", " a, b:1 ,[::1]:2, ::1,", "a b:1 [::1]:2 ::1", "a\r\nb:1\n[::1]:2,\n::1\n"} {
		var s serveSettings
		flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
		s.declareAll(flags)
		t.Setenv("P2PD_JOIN", text)
		if Must(t, applyEnvironment(flags)); !slices.Equal(tidy(s.config.Seeds), want) {
			t.Errorf("%q is %q", text, s.config.Seeds)
		}
	}
}

func TestABadItemNamesItsLineOrVariable(t *testing.T) {
	for line, cause := range map[string]string{
		"join = ['a', 'http://b']":    "not of the form HOST[:PORT]",
		"join = 'a:99999'":            "not from 1 to 65535",
		"advertise = ['a:1:2:3']":     "not of the form HOST[:PORT[:PORT]]",
		"interface = ['eth[']":        "syntax error in pattern",
		"transport = ['TCP', 'rdma']": `unknown transport "rdma"`,
	} {
		_, err := p2pd(t, "serve", "--config", fileWith(t, "name = 'a'\n"+line))
		Fails(t, err, nil, "line 2: ", cause)
	}
	t.Setenv("P2PD_JOIN", "a;b")
	_, err := p2pd(t, "serve")
	Fails(t, err, nil, "P2PD_JOIN", `"a;b" is not of the form`)
}
