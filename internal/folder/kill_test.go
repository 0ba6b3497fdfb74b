package folder_test

// These tests run a receiver in a process of its own under strace, which kills it or fails a system call at a chosen count.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"p2pd/internal/folder"
)

const (
	receiverVariable = "FOLDER_TEST_RECEIVER"
	nobody           = 65534

	// noExchange is how NFS answers.
	noExchange = "renameat2:error=EINVAL"
)

// strace follows only the first thread.
func init() { runtime.LockOSThread() }

func TestMain(m *testing.M) {
	mode := os.Getenv(receiverVariable)
	if mode == "" {
		os.Exit(m.Run())
	}
	var err error
	if mode == "unprivileged" && os.Geteuid() == 0 {
		err = errors.Join(syscall.Setgid(nobody), syscall.Setuid(nobody))
	}
	if mode == "repair" {
		err = folder.Repair(context.Background(), os.Args[2])
	} else if err == nil {
		err = receive(context.Background(), os.Args[1], os.Args[2], mode == "delete")
	}
	if err != nil {
		fmt.Println(err)
		syscall.Exit(1)
	}
	syscall.Exit(0) // os.Exit waits a second under the race detector
}

// runReceiver returns whether the receiver was killed, and otherwise its error.
func runReceiver(t *testing.T, mode, from, to string, injections ...string) (killed bool, err error) {
	_, err = exec.LookPath("strace")
	if err != nil && os.Getenv("CI") == "" {
		t.Skip("it needs strace")
	}
	must(t, err)
	args := []string{"-o", os.DevNull, "-e", "raw=all"}
	for _, injection := range injections {
		if injection != "" {
			args = append(args, "-e", "inject="+injection)
		}
	}
	cmd := exec.CommandContext(t.Context(), "strace", append(args, os.Args[0], from, to)...)
	cmd.Env = append(os.Environ(), receiverVariable+"="+mode)
	output, err := cmd.CombinedOutput()
	if err == nil {
		return false, nil
	}
	return cmd.ProcessState.Sys().(syscall.WaitStatus).Signaled(), errors.New(string(output))
}

func killAt(call string, count int) string { return call + ":signal=KILL:when=" + strconv.Itoa(count) }

var (
	before  = tree{"a.json": "old", "sub/b.bin": "old", "z.json": "-> a.json", "extra/kept": "old"}
	arrives = tree{"a.json": "new", "sub/b.bin": "new", "z.json": "new", "fresh/c\xff": "new"}
)

func inode(t *testing.T, path string) uint64 {
	info, err := os.Stat(path)
	must(t, err)
	return info.Sys().(*syscall.Stat_t).Ino
}

func TestAReceiverThatIsKilledAtAnyStepLeavesAllOrNothing(t *testing.T) {
	for _, c := range []struct {
		mode, fileSystem, calls string
		after                   tree
	}{
		{"merge", "", "renameat renameat2 mkdirat linkat unlinkat", before.with(arrives)},
		{"delete", "", "renameat renameat2", arrives},
		{"delete", noExchange, "renameat mkdirat unlinkat", arrives},
	} {
		for call := range strings.FieldsSeq(c.calls) {
			t.Run(c.mode+" "+c.fileSystem+" "+call, func(t *testing.T) {
				t.Parallel()
				from := arrives.write(t)
				for count := 1; ; count++ {
					to := before.write(t)
					identity := inode(t, to)
					killed, err := runReceiver(t, c.mode, from, to, killAt(call, count), c.fileSystem)
					if !killed {
						must(t, err)
						c.after.expect(t, to)
						if count == 1 {
							t.Fatal("it never made the call")
						}
						return
					}

					shown, _ := read(t, to)
					want := before
					if maps.Equal(shown, c.after) {
						want = c.after
					} else if c.fileSystem == "" && !maps.Equal(shown, before) || holdsBoth(shown) {
						t.Fatalf("killed at call %d, it shows %q", count, shown)
					}
					must(t, folder.Repair(t.Context(), to))
					want.expect(t, to)
					if inode(t, to) != identity {
						t.Fatalf("killed at call %d, the folder is another one", count)
					}
				}
			})
		}
	}
}

func holdsBoth(shown tree) bool {
	versions := map[string]bool{}
	for _, content := range shown {
		versions[content] = true
	}
	return versions["old"] && versions["new"]
}

// halfWay kills a receiver that has set the old files aside, and placed some of the new.
func halfWay(t *testing.T, fileSystem string) (to string) {
	to = before.write(t)
	renames := map[string]int{"": 8, noExchange: 7}
	killed, err := runReceiver(t, "merge", arrives.write(t), to, killAt("renameat", renames[fileSystem]), fileSystem)
	if !killed {
		t.Fatal("it was not killed:", err)
	}
	return to
}

func TestARepairThatIsKilledCanBeRepeated(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"", "renameat"}, {"", "renameat2"}, {noExchange, "renameat"}, {noExchange, "unlinkat"}} {
		for count, killed := 1, true; killed; count++ {
			to := halfWay(t, c[0])
			killed, _ = runReceiver(t, "repair", "", to, killAt(c[1], count))
			must(t, folder.Repair(t.Context(), to))
			before.expect(t, to)
		}
	}
}

func TestARepairKeepsWhatPeopleHaveDoneSince(t *testing.T) {
	for _, fileSystem := range []string{"", noExchange} {
		to := halfWay(t, fileSystem)
		must(t, os.Remove(to+"/a.json"))
		must(t, os.RemoveAll(to+"/extra"))
		since := tree{"a.json": "edited", "fresh/mine": "mine", "sub/mine": "mine"}
		since.writeInto(t, to)
		must(t, folder.Repair(t.Context(), to))
		since.with(tree{"sub/b.bin": "old", "z.json": "-> a.json"}).expect(t, to)
	}
}

func TestARepairDoesNotBringBackAFolderThatWasRemoved(t *testing.T) {
	to := halfWay(t, "")
	must(t, os.RemoveAll(to))
	tree{"other": "other"}.writeInto(t, to)
	must(t, folder.Repair(t.Context(), to))
	tree{"other": "other"}.expect(t, to)
}

func TestTheNextArrivalRepairsFirst(t *testing.T) {
	for _, fileSystem := range []string{"", noExchange} {
		to := halfWay(t, fileSystem)
		must(t, receive(t.Context(), tree{"next": "next"}.write(t), to, false))
		before.with(tree{"next": "next"}).expect(t, to)
	}

	// One that goes into a subfolder must not write into a stand-in.
	to := halfWay(t, "")
	must(t, receive(t.Context(), tree{"next": "next"}.write(t), to+"/sub", false))
	before.with(tree{"sub/next": "next"}).expect(t, to)
}

func TestAHalfWrittenFolderIsNotPassedOn(t *testing.T) {
	_, err := folder.Scan(halfWay(t, noExchange))
	fails(t, err, "is half written")
}

func TestARenameThatFailsIsUndone(t *testing.T) {
	t.Parallel()
	from := arrives.write(t)
	for _, fileSystem := range []string{"", noExchange} {
		failures := 0
		for count := 1; count <= 12; count++ {
			to := before.write(t)
			_, err := runReceiver(t, "delete", from, to, fmt.Sprint("renameat:error=EIO:when=", count), fileSystem)
			if err == nil {
				arrives.expect(t, to)
				continue
			}
			failures++
			fails(t, err, "input/output error")
			before.expect(t, to)
		}
		if failures < 8 {
			t.Fatalf("only %d of the 8 renames failed", failures)
		}
	}
}

func TestAnUndoThatFailsKeepsTheOldFilesForTheNextRun(t *testing.T) {
	for _, fileSystem := range []string{"", noExchange} {
		to := before.write(t)
		_, err := runReceiver(t, "delete", arrives.write(t), to, "renameat:error=EIO:when=6+", fileSystem)
		fails(t, err, "undoing the change failed too")
		must(t, folder.Repair(t.Context(), to))
		before.expect(t, to)
	}
}

func TestWithoutLocksFoldersArriveAndNoDraftIsTakenForDead(t *testing.T) {
	from, to := arrives.write(t), before.write(t)
	live, err := begin(t.Context(), from, to, false)
	must(t, err)
	_, err = runReceiver(t, "delete", from, to, "flock:error=ENOSYS")
	must(t, err)
	_, err = live.Commit(t.Context())
	must(t, err)
	live.Close()
	arrives.expect(t, to)
}

// handOver lets the unprivileged receiver own a folder and its parent.
func handOver(t *testing.T, root string) {
	if os.Geteuid() == 0 {
		must(t, exec.CommandContext(t.Context(), "chown", "-R", fmt.Sprint(nobody, ":", nobody), filepath.Dir(filepath.Dir(root))).Run())
	}
}

func TestAFolderThatCannotBeWrittenIsNamedAndNothingChanges(t *testing.T) {
	from, to := arrives.write(t), before.write(t)
	handOver(t, to)
	must(t, os.Chmod(to+"/sub", 0o555))
	_, err := runReceiver(t, "unprivileged", from, to)
	fails(t, err, "folder/sub: permission denied")
	before.expect(t, to)

	// Neither a read-only folder that is not touched nor a read-only parent is in the way.
	must(t, os.Chmod(to+"/sub", 0o755))
	for _, readOnly := range []string{to + "/extra", filepath.Dir(to)} {
		must(t, os.Chmod(readOnly, 0o555))
		_, err = runReceiver(t, "unprivileged", from, to)
		must(t, os.Chmod(readOnly, 0o755))
		must(t, err)
		before.with(arrives).expect(t, to)
	}
}

func TestALinkIntoAClosedFolderIsLeftOutUnlessItIsTheWeights(t *testing.T) {
	closed := tree{}.write(t)
	from, to := tree{"x": "new", "wandb/debug.log": "-> " + closed + "/debug.log"}.write(t), tree{}.write(t)
	handOver(t, to)
	must(t, os.Chmod(closed, 0))
	defer func() { must(t, os.Chmod(closed, 0o755)) }()
	_, err := runReceiver(t, "unprivileged", from, to)
	must(t, err)
	tree{"x": "new", "wandb/": ""}.expect(t, to)

	must(t, os.Symlink(closed+"/blob", from+"/model.safetensors"))
	_, err = runReceiver(t, "unprivileged", from, to)
	fails(t, err, "the weights are incomplete", "where its sender may not look")
}
