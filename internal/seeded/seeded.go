// Package seeded runs property tests on the same cases every time. -rapid.seed and -rapid.checks give others.
package seeded

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

// Check is [rapid.Check] with a fixed default for its seed.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		_ = seed.Set("1") // that is valid
	}
	rapid.Check(t, property)
}
