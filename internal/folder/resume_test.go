package folder_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"p2pd/internal/folder"
)

const mib = 1 << 20

// large lists a folder whose files have 8 MiB each.
func large(mode fs.FileMode, names ...string) folder.Listing {
	l := folder.Listing{Folder: true, Entries: []folder.Entry{{Folder: true, Mode: 0o755}}}
	for _, name := range names {
		l.Entries = append(l.Entries, folder.Entry{Path: []byte(name), Size: 8 * mib, Mode: mode})
	}
	return l
}

func start(t *testing.T, to string, l folder.Listing, origin string) *folder.Arrival {
	t.Helper()
	arrival, err := folder.Begin(t.Context(), to, l, folder.Options{Origin: origin})
	must(t, err)
	return arrival
}

// fill writes the first bytes of each file.
func fill(t *testing.T, arrival *folder.Arrival, l folder.Listing, bytes int) {
	for _, e := range l.Entries[1:] {
		file, err := arrival.Open(e)
		must(t, err)
		_, err = file.WriteAt([]byte(strings.Repeat("x", bytes)), 0)
		must(t, err)
		must(t, file.Close())
	}
}

// interrupt leaves 2 MiB of each file, and returns the draft.
func interrupt(t *testing.T, to string, l folder.Listing, origin string) string {
	t.Helper()
	arrival := start(t, to, l, origin)
	fill(t, arrival, l, 2*mib)
	arrival.Close()
	for _, leftover := range folder.Leftovers(to, origin) {
		if leftover.Own {
			return leftover.Path
		}
	}
	t.Fatal("nothing was kept")
	return ""
}

func expectKept(t *testing.T, arrival *folder.Arrival, entries ...int) {
	t.Helper()
	var want []folder.Span
	for _, entry := range entries {
		want = append(want, folder.Span{Entry: entry, Size: 2 * mib})
	}
	if !reflect.DeepEqual(arrival.Kept(), want) {
		t.Fatalf("it goes on from %v, want %v", arrival.Kept(), want)
	}
}

func expectDrafts(t *testing.T, to string, count int) {
	t.Helper()
	_, drafts := read(t, filepath.Dir(to))
	if len(drafts) != count {
		t.Fatalf("the drafts are %q, want %d", drafts, count)
	}
}

func finish(t *testing.T, arrival *folder.Arrival) {
	t.Helper()
	_, err := arrival.Commit(t.Context())
	must(t, err)
	arrival.Close()
}

func stat(t *testing.T, path string) fs.FileInfo {
	info, err := os.Stat(path)
	must(t, err)
	return info
}

func TestWhatIsKeptIsPrivateTakesNoSpareSpaceAndGetsTodaysRights(t *testing.T) {
	to := t.TempDir() + "/new"
	draft := interrupt(t, to, large(0o644, "a\xff"), "")
	space := stat(t, draft+"/new/a\xff").Sys().(*syscall.Stat_t).Blocks * 512
	if stat(t, draft).Mode().Perm() != 0o700 || space > 3*mib {
		t.Fatalf("the draft has mode %v, and takes %d bytes", stat(t, draft).Mode(), space)
	}

	// Meanwhile the folder has been made, and the source's file has become private and shorter.
	must(t, os.Mkdir(to, 0o755))
	now := large(0o600, "added", "a\xff")
	now.Entries[2].Size = 3 * mib
	arrival := start(t, to, now, "")
	expectKept(t, arrival, 2)
	finish(t, arrival)
	if info := stat(t, to+"/a\xff"); info.Mode() != 0o600 || info.Size() != 3*mib {
		t.Fatal(info.Mode(), info.Size())
	}
	expectDrafts(t, to, 0)
}

func TestAKilledReceiversFilesAreKeptAtAnyStepBeforeTheyAppear(t *testing.T) {
	t.Parallel()
	source := tree{"a": strings.Repeat("a", 2*mib), "b": strings.Repeat("b", 2*mib)}
	from := source.write(t)
	for _, c := range [][2]string{{"", killAt("renameat", 1)}, {"", killAt("renameat2", 2)}, {noExchange, killAt("renameat", 5)}} {
		to := tree{"a": "old", "b": "old"}.write(t)
		killed, err := runReceiver(t, "merge", from, to, c[1], c[0])
		if !killed {
			t.Fatal("it was not killed:", err)
		}
		arrival := start(t, to, large(0o644, "a", "b"), "")
		expectKept(t, arrival, 1, 2)
		arrival.Close()
		if shown, _ := read(t, to); shown["a"] != "old" || shown["b"] != "old" {
			t.Fatal("the old files are not back after", c)
		}
	}
}

func TestKeptFilesThatAreLinkedElsewhereAreNotWrittenTo(t *testing.T) {
	to, elsewhere := tree{}.write(t), tree{"precious": "old"}.write(t)
	l := large(0o644, "hard", "plain", "soft")
	draft := interrupt(t, to, l, "")
	must(t, os.Link(draft+"/new/hard", elsewhere+"/backup"))
	must(t, os.Remove(draft+"/new/soft"))
	must(t, os.Symlink(elsewhere+"/precious", draft+"/new/soft"))

	arrival := start(t, to, l, "")
	defer arrival.Close()
	expectKept(t, arrival, 2)
}

func TestEachOriginKeepsOneDraftForAPlace(t *testing.T) {
	to := tree{}.write(t)
	for _, name := range []string{"step1", "step2", "rank0"} {
		interrupt(t, to, large(0o644, name), "a")
	}
	interrupt(t, to, large(0o644, "rank1"), "b")
	expectDrafts(t, to, 2)

	// Another node can go on from the same file.
	for origin, name := range map[string]string{"a": "rank0", "c": "rank1"} {
		arrival := start(t, to, large(0o644, name), origin)
		expectKept(t, arrival, 1)
		finish(t, arrival)
	}
	expectDrafts(t, to, 0)
}

func TestTwoArrivalsAtOnePlaceShareNoFile(t *testing.T) {
	to, l := tree{}.write(t), large(0o644, "a")
	interrupt(t, to, l, "")
	first, second := start(t, to, l, ""), start(t, to, l, "")
	expectKept(t, first, 1)
	expectKept(t, second)

	first.Close()
	finish(t, second)
	expectDrafts(t, to, 0)
}

func TestADraftWaitsAWeekForItsOwnCommand(t *testing.T) {
	parent, l := tree{}.write(t), large(0o644, "a")
	longAgo := time.Now().Add(-8 * 24 * time.Hour)
	recent := interrupt(t, parent+"/recent", l, "")
	for _, draft := range []string{interrupt(t, parent+"/abandoned", l, ""), interrupt(t, parent+"/late", l, "")} {
		must(t, os.Chtimes(draft+"/kept", longAgo, longAgo))
	}

	must(t, folder.Repair(t.Context(), parent+"/late"))
	arrival := start(t, parent+"/late", l, "")
	expectKept(t, arrival, 1)
	finish(t, arrival)
	if left := folder.Leftovers(parent+"/late", ""); !slices.Equal(left, []folder.Leftover{{Path: recent, Bytes: 2 * mib}}) {
		t.Fatal(left)
	}
}

func TestARunThatIsRefusedOrCancelledCostsNothingThatWasKept(t *testing.T) {
	to, l := tree{"in-the-way/x": "old"}.write(t), large(0o644, "a")
	interrupt(t, to, l, "")
	_, err := folder.Begin(t.Context(), to, large(0o644, "in-the-way"), folder.Options{})
	fails(t, err, "is in the way")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = folder.Begin(cancelled, to, l, folder.Options{})
	fails(t, err, "canceled")

	arrival := start(t, to, l, "")
	defer arrival.Close()
	expectKept(t, arrival, 1)
}

func TestKeptDraftsAreNotSentAndGoWithDelete(t *testing.T) {
	to := tree{"x": "old", "sub/": ""}.write(t)
	interrupt(t, to, large(0o644, "a"), "another")
	interrupt(t, to+"/sub", large(0o644, "a"), "another")
	source, err := folder.Scan(to)
	must(t, err)
	if files, _, _ := source.Listing.Totals(); files != 1 {
		t.Fatal(source.Listing)
	}

	must(t, receive(t.Context(), arrives.write(t)+"/a.json", to, true))
	tree{"a.json": "new"}.expect(t, to)
}

func TestAnEarlierReleasesDraftsGoAndTheUsersLookalikesStay(t *testing.T) {
	earlier := func(letter string) string { return draftPrefix + strings.Repeat(letter, 26) }
	mine := []string{draftPrefix + "notes.txt", draftPrefix + "saved/new/x", earlier("C") + ".bak"}
	to := tree{
		earlier("A"): "a file", earlier("B") + "/journal": "the source's", earlier("B") + "/record": "too", earlier("B") + "/lock/x": "too",
		mine[0]: "mine", mine[1]: "mine", mine[2]: "mine",
	}.write(t)
	_, err := folder.Scan(to)
	must(t, err)

	must(t, receive(t.Context(), arrives.write(t), to, true))
	for _, name := range mine {
		stat(t, to+"/"+name)
	}
	left, err := filepath.Glob(to + "/" + draftPrefix + "*")
	if len(left) != len(mine) {
		t.Fatal(left, err)
	}
}

func TestSpansOutsideTheSourceAreRefused(t *testing.T) {
	l := large(0o644, "a", "b")
	must(t, l.CheckSpans([]folder.Span{{1, 0, 1}, {1, 1, 8*mib - 1}, {2, 0, 1}}))
	for _, spans := range [][]folder.Span{
		{{0, 0, 1}}, {{-1, 0, 1}}, {{3, 0, 1}}, {{1, -1, 1}}, {{1, 0, 0}}, {{1, 1, 8 * mib}}, {{1, 1, 1<<63 - 1}},
		{{1, 0, 2}, {1, 1, 2}}, {{2, 0, 1}, {1, 0, 1}},
	} {
		fails(t, l.CheckSpans(spans), "does not have")
	}
}
