package collective

import (
	"bytes"
	"fmt"
	"maps"
	"strings"
	"testing"

	"p2pd/internal/flow"
	"p2pd/internal/proto"
	"p2pd/internal/schedule"
)

// spreadOut returns a world with a node for each letter, and one more rank on the first. Nodes with the same letter
// measure each other to be near. Those with a capital are named for it, and the others have no name.
func spreadOut(t *testing.T, seed uint64, letters string) *world {
	var names, sites []string
	for rank := range len(letters) + 1 {
		node := rank % len(letters)
		letter := letters[node : node+1]
		names = append(names, fmt.Sprint(strings.ToLower(letter), node))
		sites = append(sites, strings.Trim(letter, "abc"))
	}
	w := newWorldOfSites(t, seed, names, sites)
	w.isNear = func(from, to string) bool { return from[0] == to[0] }
	return w
}

func (w *world) crossed() (total int) {
	for path, size := range w.moved {
		if path[0][0] != path[1][0] {
			total += size
		}
	}
	return total
}

// postCopy has each rank give bytes of its own number.
func (w *world) postCopy(kind schedule.Kind, size, root int) (want [][]byte) {
	call := proto.Call{Kind: uint8(kind), DType: "uint8", Element: 1, Size: int64(size), Root: root}
	var whole []byte
	for rank, c := range w.clients {
		inSize, outSize := specFor(call).Buffers(rank, len(w.clients))
		in := bytes.Repeat([]byte{byte(rank + 1)}, int(inSize))
		whole = append(whole, in...)
		c.post(call, in, int(outSize))
	}
	for _, c := range w.clients {
		want = append(want, whole[:len(c.ops[len(c.ops)-1].out)])
	}
	return want
}

func TestCopiesCrossOnceByNamesOrByRoundTrips(t *testing.T) {
	const size = 40_000
	for seed, letters := range []string{"ababab", "ABABAB", "aabABb", "abcabcb", strings.Repeat("ab", 10), "Ba" + strings.Repeat("abc", 6)} {
		places := map[rune]bool{}
		for _, letter := range strings.ToLower(letters) {
			places[letter] = true
		}
		for kind, whole := range map[schedule.Kind]int{schedule.Broadcast: size, schedule.AllGather: size * (len(letters) + 1)} {
			w := spreadOut(t, uint64(seed), letters)
			want := w.postCopy(kind, size, 3)
			w.run()
			w.checkResults([][][]byte{want})
			if least := whole * (len(places) - 1); w.crossed() != least {
				t.Errorf("%v on %s: %d bytes crossed, and %d had to", kind, letters, w.crossed(), least)
			}
		}
	}
}

// The root has too much to send with its votes. The others have nothing, so each of them would have carried its own.
func TestABroadcastThatOnlyItsRootCannotCarryCrossesOnce(t *testing.T) {
	w := spreadOut(t, 1, strings.Repeat("ab", 6))
	want := w.postCopy(schedule.Broadcast, proto.MaxInline, 3)
	w.run()
	w.checkResults([][][]byte{want})
	if w.crossed() != proto.MaxInline {
		t.Errorf("%d bytes crossed, and %d had to", w.crossed(), proto.MaxInline)
	}
}

func TestReductionsFollowNamesAndNoRoundTrip(t *testing.T) {
	const size = 400_000
	reduce := func(letters string, isNear func(from, to string) bool) *world {
		w := spreadOut(t, 1, letters)
		w.isNear = isNear
		w.addOne(size, w.clients...)
		w.checkSum(size)
		return w
	}
	sameLetter := func(from, to string) bool { return from[0] == to[0] }

	if !maps.Equal(reduce("ababab", sameLetter).moved, reduce("ababab", nil).moved) {
		t.Error("round trips changed the way of a reduction")
	}
	for _, letters := range []string{"ABABAB", "AbAbb"} {
		if crossed := reduce(letters, nil).crossed(); crossed != 2*size {
			t.Errorf("on %s, %d bytes crossed, and %d had to", letters, crossed, 2*size)
		}
	}
}

// The work areas are small or large at random, and the partial sums are four times as wide as the elements.
func TestCollectivesAcrossSitesFinishInAnyOrderOfEvents(t *testing.T) {
	for seed, letters := range []string{"ABAB", "BAAAc", "ABCABCA", "BB" + strings.Repeat("A", 18)} {
		w := spreadOut(t, uint64(seed), letters)
		w.inPlace = true
		count := 2 << 20 / len(letters)
		wants := [][][]byte{
			w.postAverage(schedule.AllReduce, count, -1),
			w.postAverage(schedule.ReduceScatter, count/len(letters), -1),
			w.postCopy(schedule.Broadcast, count, len(letters)-1),
			w.postAverage(schedule.Reduce, count, -1),
		}
		w.run()
		w.checkResults(wants)
	}
}

func TestAGatewaySendsNoMoreThanItsWindowToADistantSite(t *testing.T) {
	w := spreadOut(t, 1, "ABAB")
	w.jammed = map[[2]string]bool{{"a0", "b1"}: true}
	w.postCopy(schedule.Broadcast, 16<<20, 0)
	w.run()

	var lent int
	for _, data := range w.nodes["a0"].put {
		lent += len(data)
	}
	// The paths of this world carry up to 1 MiB in a round trip.
	if window := crossingGain << 20; lent < minCrossing || lent > window {
		t.Errorf("%d bytes are on their way, with a window of up to %d", lent, window)
	}
}

func TestAVoteThatNamesAStrangerAsNearIsRefused(t *testing.T) {
	for _, pair := range []nearPair{{1, 0}, {1, 2}, {-1, 0}} {
		w := newWorld(t, 1, []string{"a", "b"})
		voted := message{kind: kindVote, epoch: 9, seq: 1, vote: vote{call: sumOf(1), near: []nearPair{pair}}}
		err := w.nodes["a"].handle(flow.Message{Node: "b", Body: voted.Append(nil)})
		if isValid := pair == (nearPair{1, 0}); (err == nil) != isValid {
			t.Errorf("%v gave %v", pair, err)
		}
	}
}
