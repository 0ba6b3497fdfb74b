// Package vectors holds tests to the bytes in testdata/wire-v2.json, which every release must go on writing and reading.
package vectors

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

// load asks Go where the module is, since a build with -trimpath does not know its own files' paths.
var load = sync.OnceValues(func() (all map[string]string, err error) {
	goMod, err := exec.CommandContext(context.Background(), "go", "env", "GOMOD").Output()
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(filepath.Join(filepath.Dir(string(goMod)), "testdata", "wire-v2.json"))
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(text, &all)
	return all, err
})

// Check fails the test unless encoded starts with the named vector, and returns that. Later fields may follow.
func Check(t *testing.T, name string, encoded []byte) []byte {
	t.Helper()
	all, err := load()
	if err != nil {
		t.Fatal(err)
	}
	want, err := hex.DecodeString(all[name])
	if err != nil || len(want) == 0 || !bytes.HasPrefix(encoded, want) {
		t.Errorf("vector %q is %x, want %s", name, encoded, all[name])
	}
	return want
}
