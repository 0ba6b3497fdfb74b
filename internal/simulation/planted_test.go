package simulation

// Each rule of recovery is broken in turn, in a copy of the daemon's own source, and the tests must notice.

import (
	"encoding/json"
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

var planted = flag.Bool("planted", false, "plant bugs in the daemon's recovery, which compiles it again for each")

// plantedBug replaces some text in a file of a neighbouring package.
type plantedBug struct{ what, file, old, new string }

var plantedBugs = []plantedBug{
	{
		"a piece that is done again is added up in another order", "collective/task.go",
		"t.execution.fold(", "if t.execution.group.attempt > 0 && len(operands) > 2 { operands[0], operands[2] = operands[2], operands[0] }\nt.execution.fold(",
	},
	{"what was said in an earlier attempt still counts", "collective/engine.go", "m.attempt < g.attempt &&", "false &&"},
	{"a rank completes before the others have their results", "collective/complete.go", "if g.dueDown(r.records) {", "if r.records.own {"},
	{"a small output counts as recorded in the daemon's memory", "collective/complete.go", "e.unrecorded++", "c.saving = false"},
	{"an input is overwritten before its piece is marked", "collective/final.go", "marks.SetInSlot(out.Offset, t.step.Size, t.result.Offset())", ""},
	{"a daemon that survives forgets which pieces are final", "collective/retry.go", "c.final.AddAll(c.written, 0)", "c.final"},
	{"a slot is used again before its client has copied it", "collective/retry.go", "c.copies.Owed() > 0 ||", ""},
	{"final pieces are reduced again", "schedule/final.go", "s.Merges, s.Partial = true, false", "return"},
	{"a daemon drops its votes before every node is complete", "collective/keep.go", "g.kept[count].seq <= g.stable", "g.kept[count].seq < g.settled"},
	{
		"a group that resumes forgets its sites", "collective/restart.go",
		"groupFor(stream, nodes, sites)", "groupFor(stream, nodes, make([]string, len(sites)))",
	},
	{"a message that was delivered is taken as a new one", "transfer/restart.go", "ended, delivered := p.ledger.Outcome(o.seq)", "var ended, delivered bool"},
}

// overlay returns a file for `go test -overlay`.
func (bug plantedBug) overlay(t *testing.T) string {
	original, err := filepath.Abs(filepath.Join("..", bug.file))
	if err != nil {
		t.Fatal(err)
	}
	source, err := os.ReadFile(original)
	if err != nil || strings.Count(string(source), bug.old) != 1 {
		t.Fatalf("%s must have %q once: %v", bug.file, bug.old, err)
	}

	folder := t.TempDir()
	changed, overlay := filepath.Join(folder, "changed.go"), filepath.Join(folder, "overlay.json")
	mapping, err := json.Marshal(map[string]any{"Replace": map[string]string{original: changed}})
	text := strings.Replace(string(source), bug.old, bug.new, 1)
	err = errors.Join(err, os.WriteFile(changed, []byte(text), 0o600), os.WriteFile(overlay, mapping, 0o600))
	if err != nil {
		t.Fatal(err)
	}
	return overlay
}

// Without -planted, this only holds that each bug still has its place.
func TestBugsPlantedInTheDaemonAreFound(t *testing.T) {
	for _, bug := range plantedBugs {
		overlay := bug.overlay(t)
		if !*planted {
			continue
		}

		// No event of the simulation is cut short, so a torn copy has a test of its own.
		test := []string{"test", "-vet=off", "-overlay", overlay, "-run", "TestJobsOutliveTheirDaemons", ".", "-seeds", "20000"}
		if strings.Contains(bug.old, "SetInSlot") {
			test = append(test[:4], "-run", "TestAPieceThatIsTorn", "../collective")
		}
		output, _ := exec.CommandContext(t.Context(), "go", test...).CombinedOutput()
		_, finding, found := strings.Cut(string(output), "--- FAIL")
		if !found {
			t.Errorf("it went unnoticed that %s: %s", bug.what, output)
			continue
		}
		t.Logf("%s: %s", bug.what, strings.TrimSpace(strings.Split(finding, "\n")[1]))
	}
}
