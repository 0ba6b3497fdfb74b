// Package vectors holds tests to the bytes in testdata/wire-v2.json, which every release must go on writing and reading.
package vectors

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

// Check fails the test unless encoded starts with the named vector, and returns that. Later fields may follow.
func Check(t *testing.T, name string, encoded []byte) []byte {
	t.Helper()
	_, here, _, _ := runtime.Caller(0)
	var all map[string]string
	text, err := os.ReadFile(filepath.Join(here, "../../../testdata/wire-v2.json"))
	if err = errors.Join(err, json.Unmarshal(text, &all)); err != nil {
		t.Fatal(err)
	}
	want, err := hex.DecodeString(all[name])
	if err != nil || len(want) == 0 || !bytes.HasPrefix(encoded, want) {
		t.Errorf("vector %q is %x, want %s", name, encoded, all[name])
	}
	return want
}
