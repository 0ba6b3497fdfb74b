package handover

import (
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func addresses(port uint16) []Address { return []Address{{netip.IPv6Loopback(), port, port + 1}} }

func TestAnEntranceIsKeptUntilAnotherIsFound(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "note"))
	must(t, err)
	defer file.Close()

	for _, run := range []struct{ found, want []Address }{
		{addresses(300), addresses(300)}, {nil, addresses(300)}, {addresses(400), addresses(400)},
	} {
		n, err := openNote(file)
		must(t, err)
		must(t, n.SetPeer(Peer{Name: "b", Addresses: addresses(100), Entrances: run.found}))

		next, err := openNote(file)
		must(t, err)
		if got := next.Peers()[0].Entrances; !reflect.DeepEqual(got, run.want) {
			t.Fatalf("after a run that found %v, the next has %v", run.found, got)
		}
	}
}

func TestANoteThatIsTornAnywhereKeepsWhatCameBeforeAndAfter(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "note"))
	must(t, err)
	defer file.Close()
	reopen := func() *Note {
		n, err := openNote(file)
		must(t, err)
		return n
	}
	at := func(port uint16) Peer { return Peer{Name: "b", Addresses: addresses(port)} }

	first := reopen()
	must(t, first.SetPeer(at(100)))
	whole := first.size
	must(t, first.SetPeer(at(100)))
	if first.size != whole {
		t.Fatal("the note grew with no news")
	}

	for kept := range whole {
		must(t, file.Truncate(whole))
		must(t, reopen().SetPeer(at(200)))
		must(t, file.Truncate(whole+kept))
		self := Self{Name: "a", LinkPort: 1}
		must(t, reopen().SetSelf(self))

		last := reopen()
		if last.Self() != self || !reflect.DeepEqual(last.Peers(), []Peer{at(100)}) {
			t.Fatalf("torn after %d bytes, it has %+v and %+v", kept, last.Self(), last.Peers())
		}
	}
}
