package main

import (
	"path/filepath"
	"strings"
	"testing"

	. "p2pd/internal/testbed"
)

func TestAPathInTheFileStartsAtHomeOrBesideTheFile(t *testing.T) {
	t.Setenv("HOME", "/home/alice")
	for text, want := range map[string]string{"~/s": "/home/alice/s", "run/s": "FOLDER/run/s", "/run/s": "/run/s", "@s": "@s", "": ""} {
		flags, file := serveCommand().Flags(), fileWith(t, "socket = '"+text+"'\nkey-file = 'unused'")
		Must(t, flags.Parse([]string{"--key-file=key"}))
		Must(t, applyFile(flags, file))
		socket, key := flags.Lookup("socket").Value.String(), flags.Lookup("key-file").Value.String()
		if socket != strings.Replace(want, "FOLDER", filepath.Dir(file), 1) || key != "key" {
			t.Errorf("%q is %q, and the flag's key is %q", text, socket, key)
		}
	}
}

func TestAFlagExpandsHomeAndRefusesWhatElseAShellWould(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	for text, want := range map[string]string{"~/s": home + "/s", "~bob/s": "only ~/ is expanded", "$HOME/s": "only ~/ is expanded"} {
		_, err := p2pd(t, "status", "--socket="+text)
		Fails(t, err, nil, want)
	}
}
