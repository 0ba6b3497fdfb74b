package rendezvous

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"p2pd/internal/seeded"
)

// mesh carries notes between nodes, in order on each pair and otherwise as the test chooses.
type mesh struct {
	nodes  []*Groups
	names  []string
	queues [][][]byte // by sender and receiver
	claims int
}

type port struct {
	*mesh
	from int
}

func (p port) Nodes() []string  { return p.names }
func (port) Watch(string, bool) {}
func (p port) Send(to string, msg []byte) {
	i := p.from*len(p.names) + slices.Index(p.names, to)
	p.queues[i] = append(p.queues[i], msg)
}

func newMesh(nodes int) *mesh {
	m := &mesh{queues: make([][][]byte, nodes*nodes)}
	for i := range nodes {
		m.names = append(m.names, fmt.Sprint("n", i))
		m.nodes = append(m.nodes, NewGroups(m.names[i], port{m, i}))
	}
	return m
}

// step delivers from the first queue, counting from start, that has a note.
func (m *mesh) step(start int) bool {
	for j := range m.queues {
		if i := (start + j) % len(m.queues); len(m.queues[i]) > 0 {
			msg := m.queues[i][0]
			m.queues[i] = m.queues[i][1:]
			if err := m.nodes[i%len(m.names)].Message(m.names[i/len(m.names)], msg); err != nil {
				panic(err)
			}
			return true
		}
	}
	return false
}

func (m *mesh) settle() {
	for i := 0; m.step(i); i++ {
		if i > 1e6 {
			panic("the notes never end")
		}
	}
}

type holder struct {
	*Seat
	rank         int
	epoch        uint64
	formed, left bool
	refusal      string
	gone         []int
}

func (h *holder) Placed(epoch uint64, _ []string) { h.epoch = epoch }
func (h *holder) Unplaced()                       { h.epoch, h.gone = 0, nil }
func (h *holder) Formed()                         { h.formed = true }
func (h *holder) Refused(reason string)           { h.refusal, h.left = reason, true }
func (h *holder) Gone(rank int, _ string, _ bool) { h.gone = append(h.gone, rank) }

func (h *holder) leave() {
	if !h.left {
		h.left = true
		h.Leave("left", true)
	}
}

func (m *mesh) claim(node, rank, size int, token string) *holder {
	m.claims++
	h := &holder{rank: rank}
	var err error
	c := Claim{Group: "job", Token: token, Rank: rank, Size: size, Nonce: fmt.Sprint(m.claims), At: time.Unix(int64(m.claims), 0)}
	if h.Seat, err = m.nodes[node].Claim(c, h); err != nil {
		h.Refused(err.Error())
	}
	return h
}

func TestGroupsFormWhateverTheOrderAndWhoeverDropsOut(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		m, size := newMesh(rapid.IntRange(1, 4).Draw(t, "nodes")), rapid.IntRange(1, 4).Draw(t, "size")
		anyNode := rapid.IntRange(0, len(m.nodes)-1)
		var holders []*holder
		for range rapid.IntRange(0, 30).Draw(t, "actions") {
			if len(holders) > 0 && rapid.IntRange(0, 2).Draw(t, "leave") == 0 {
				rapid.SampledFrom(holders).Draw(t, "who").leave()
			} else {
				holders = append(holders, m.claim(anyNode.Draw(t, "node"), rapid.IntRange(0, size-1).Draw(t, "rank"), size, ""))
			}
			for _, queue := range rapid.SliceOfN(rapid.IntRange(0, 15), 0, 20).Draw(t, "deliveries") {
				m.step(queue)
			}
		}
		m.settle()
		for _, h := range holders {
			if h.left || !h.formed {
				continue
			}
			for rank := range size {
				present := func(other *holder) bool {
					return !other.left && other.formed && other.epoch == h.epoch && other.rank == rank
				}
				if slices.ContainsFunc(holders, present) == slices.Contains(h.gone, rank) {
					t.Fatalf("rank %d is wrong about whether rank %d is still there", h.rank, rank)
				}
			}
		}

		// Those that formed give up; those still waiting are joined by the ranks that they lack.
		for _, h := range holders {
			if h.formed {
				h.leave()
			}
		}
		m.settle()
		holders = slices.DeleteFunc(holders, func(h *holder) bool { return h.left })
		for rank := range size {
			if !slices.ContainsFunc(holders, func(h *holder) bool { return h.rank == rank }) {
				holders = append(holders, m.claim(anyNode.Draw(t, "node"), rank, size, ""))
			}
		}
		m.settle()
		for _, h := range holders {
			if len(holders) != size || !h.formed || h.epoch != holders[0].epoch || len(h.gone) > 0 {
				t.Fatalf("of %d claims, rank %d is %+v", len(holders), h.rank, h)
			}
		}
		for _, h := range holders {
			h.leave()
		}
		m.settle()
		for _, n := range m.nodes {
			if len(n.groups)+len(n.watchers) > 0 {
				t.Fatalf("%s keeps %v and %v", n.node, n.groups, n.watchers)
			}
		}
	})
}

func TestARefusedClaimDoesNotHideItsRivalFromRankZero(t *testing.T) {
	m := newMesh(2)
	rival, root, refused := m.claim(1, 1, 2, ""), m.claim(0, 0, 2, ""), m.claim(0, 1, 2, "")
	for m.step(1) { // node 1 answers rank 0 before it refuses the other
	}
	if !refused.left || !rival.formed || !root.formed {
		t.Fatalf("%+v, %+v, %+v", rival, root, refused)
	}
}

func TestTwoClaimantsOfRankZeroDoNotProposeForEver(t *testing.T) {
	m := newMesh(2)
	holders := []*holder{m.claim(1, 3, 4, ""), m.claim(0, 0, 4, ""), m.claim(1, 1, 4, ""), m.claim(0, 1, 4, "")}
	for _, queue := range []int{11, 0, 12} {
		m.step(queue)
	}
	holders = append(holders, m.claim(1, 0, 4, ""), m.claim(0, 2, 4, ""))
	if m.settle(); !holders[1].left && !holders[4].left {
		t.Fatal("neither was refused")
	}
}

func TestAConflictingClaimIsRefusedAndTheFirstStays(t *testing.T) {
	for node := range 3 {
		m := newMesh(3)
		first := m.claim(0, 1, 2, "token")
		for want, later := range map[string]*holder{
			`rank 1 is held by a live client on node "n0"`: m.claim(node, 1, 2, "token"),
			"gave its size as 2, not 3":                    func() *holder { m.settle(); return m.claim(node, 0, 3, "token") }(),
			"the token differs":                            func() *holder { m.settle(); return m.claim(node, 0, 2, "guess") }(),
		} {
			if m.settle(); !strings.Contains(later.refusal, want) {
				t.Errorf("from n%d: the refusal is %q, want %q", node, later.refusal, want)
			}
		}
		missing := fmt.Sprint(first.Missing())
		m.claim(1, 0, 2, "token")
		if m.settle(); missing != "[0]" || !first.formed {
			t.Errorf("the first claim missed %s, and is %+v", missing, first)
		}
	}
}

func TestARankThatReturnsGetsAFreshEpoch(t *testing.T) {
	m := newMesh(2)
	a, b := m.claim(0, 0, 2, ""), m.claim(1, 1, 2, "")
	m.settle()
	m.nodes[0].Down("n1", errors.New("cut"))
	m.nodes[1].Down("n0", errors.New("cut"))
	b.leave()
	again := m.claim(1, 1, 2, "")
	if m.settle(); again.formed || fmt.Sprint(a.gone) != "[1]" {
		t.Fatalf("the old group took the rank back, or missed its loss: %+v", a)
	}
	a.leave()
	m.claim(0, 0, 2, "")
	if m.settle(); !again.formed || again.epoch == b.epoch {
		t.Fatalf("%+v", again)
	}
}

func FuzzNotes(f *testing.F) {
	r := roster{round{1, 1}, []string{"n1", "n0"}, []string{"9", "1"}}
	for kind := noteClaim; kind <= noteGone; kind++ {
		f.Add(note{kind: kind, group: "job", claim: claim{rank: 1, size: 2, nonce: "9"}, roster: r}.encode(), kind%2 == 0)
	}
	f.Add(Member{Addresses: []Address{{IP: loopback}}}.meta(), false)
	f.Fuzz(func(t *testing.T, msg []byte, formed bool) {
		m := newMesh(2)
		holders := []*holder{m.claim(0, 0, 2, ""), m.claim(1, 1, 2, "")}
		if formed {
			m.settle()
		}
		_ = m.nodes[0].Message("n1", msg)
		_, _ = parseMember("n", msg)
		for _, h := range holders {
			h.leave()
		}
		if n := m.nodes[0]; len(n.groups)+len(n.watchers) > 0 {
			t.Fatalf("it keeps %v and %v", n.groups, n.watchers)
		}
	})
}
