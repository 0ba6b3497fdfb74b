package elastic

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"time"

	"p2pd/internal/vectors"
)

func exampleRoster(number uint64) *roster {
	return &roster{
		jobSettings: jobSettings{job: 1, name: "job", token: "hash", minSize: 2, grace: time.Second, stuckTimeout: time.Minute},
		number:      number, epoch: 3, step: 4, overdue: true,
		members: []RosterEntry{{ID: 5, Node: "a", PID: 6, Holds: true, Since: 1}, {ID: 7, Node: "b", PID: 8, Since: 3}},
		joins:   3, departures: 1,
		departed: []Departure{{ID: 9, Node: "c", PID: 10, Cause: Silent}},
	}
}

var examples = map[string]message{
	"elastic seek":  &seek{name: "job", seeker: 2, create: true},
	"elastic offer": &offer{name: "job", seeker: 2, creator: 3, jobs: []sighting{{live: true, roster: exampleRoster(4)}}, indirect: indirectInfo{"a", 5, "b"}},
	"elastic report": &report{
		number: 3, epoch: 3, flags: attended | contested,
		standings: []standing{{rank: 1, phase: succeeded, voted: true}},
		silent:    []string{"b"}, guests: []string{"d"}, candidates: []candidate{{id: 11, pid: 12}},
	},
	"elastic prepare": &prepare{number: 3, ballot: 1 << rankBits},
	"elastic accept":  &accept{ballot: 1 << rankBits, value: exampleRoster(4)},
	"elastic vote":    &vote{number: 3, ballot: 2 << rankBits, ranks: []int{1}, promised: 2 << rankBits, accepted: 1 << rankBits, value: exampleRoster(4)},
	"elastic decided": &decided{exampleRoster(4)},
}

func exampleEntry() *entry {
	return &entry{node: "a", roster: exampleRoster(3), ledger: ledger{
		id: 5, hasTakenPart: true, since: 1, cause: Stuck, succeeded: true, stepping: 3,
		phase: ready, promised: 2 << rankBits, accepted: 1 << rankBits, value: exampleRoster(4),
	}}
}

func TestMessagesMatchTheirVectorsAndAreRefusedWhenCutShort(t *testing.T) {
	for name, want := range examples {
		encoded := vectors.Check(t, name, encode(1, want))
		if job, got, err := parse(encoded); err != nil || job != 1 || !reflect.DeepEqual(got, want) {
			t.Error(name, got, err)
		}
		for length := range encoded {
			if _, _, err := parse(encoded[:length]); err == nil {
				t.Errorf("%d bytes were taken for all of %s", length, name)
			}
		}
	}
}

func TestMessagesOutOfRangeAreRefused(t *testing.T) {
	crowded, hasty := exampleRoster(4), exampleRoster(4)
	for range MaxMembers {
		crowded.members = append(crowded.members, crowded.members[0])
	}
	hasty.grace = 0
	for name, encoded := range map[string][]byte{
		"too many members":      encode(1, &decided{crowded}),
		"no grace":              encode(1, &decided{hasty}),
		"another job's roster":  encode(2, &decided{exampleRoster(4)}),
		"the first ballot":      encode(1, &accept{ballot: firstBallot, value: exampleRoster(4)}),
		"another roster's vote": encode(1, &vote{number: 9, accepted: 1 << rankBits, value: exampleRoster(4)}),
		"a negative rank":       encode(1, &vote{ranks: []int{-1}}),
		"an unknown phase":      encode(1, &report{standings: []standing{{phase: lost + 1}}}),
		"an unknown kind":       make([]byte, 64),
	} {
		if _, _, err := parse(encoded); err == nil {
			t.Error(name)
		}
	}
}

func mustWrite(t *testing.T, s *slots, e *entry) {
	t.Helper()
	if err := s.write(e); err != nil {
		t.Fatal(err)
	}
}

func TestARecordMatchesItsVectorAndATornWriteLeavesTheEntryBefore(t *testing.T) {
	var whole memory
	writer, old, next := slots{record: &whole}, exampleEntry(), exampleEntry()
	next.phase = succeeded
	mustWrite(t, &writer, old)
	vectors.Check(t, "elastic record", whole[1])
	mustWrite(t, &writer, old)
	before := bytes.Clone(whole[1])
	mustWrite(t, &writer, next)

	for length := range len(whole[1]) + 1 {
		torn := memory{whole[0], bytes.Clone(before)}
		copy(torn[1], whole[1][:length])
		want := old
		if bytes.Equal(torn[1], whole[1]) {
			want = next
		}
		if got, err := (&slots{record: &torn}).read(); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatal(length, got, err)
		}
	}
}

func TestTheLargestEntryFitsASlot(t *testing.T) {
	e, long := exampleEntry(), strings.Repeat("x", MaxName)
	e.node = long
	for _, r := range []*roster{e.roster, e.value} {
		r.name, r.token, r.members, r.departed = long, long, nil, nil
		for range MaxMembers {
			r.members = append(r.members, RosterEntry{Node: long})
		}
		for range maxDeparted {
			r.departed = append(r.departed, Departure{Node: long})
		}
	}
	if size := slotHeader + len(e.append(nil)); size > slotSize {
		t.Error(size)
	}
}

// FuzzEngine gives an engine any record, and then any two messages.
func FuzzEngine(f *testing.F) {
	for _, first := range examples {
		for _, second := range examples {
			f.Add([]byte(exampleEntry().append(nil)), encode(1, first), encode(1, second))
		}
	}
	emptied := exampleRoster(4)
	emptied.members = nil // which only a new epoch may do
	f.Add([]byte{}, encode(1, &decided{emptied}), []byte{})

	f.Fuzz(func(t *testing.T, record, first, second []byte) {
		recorded, err := parseEntry(record)
		if err != nil {
			recorded = exampleEntry()
		}
		recorded.roster.token = hashToken(recorded.roster.name, "")
		c, e := &caller{}, alone("a")
		mustWrite(t, &slots{record: c}, recorded)
		c.join(t, e, recorded.roster.name)

		now := origin
		for _, encoded := range [][]byte{first, second} {
			c.Regroup(now, recorded.roster.step)
			job, m, err := parse(encoded)
			if err != nil {
				continue
			}
			if _, again, err := parse(encode(job, m)); err != nil || !reflect.DeepEqual(again, m) {
				t.Fatal(m, again, err)
			}
			switch m := m.(type) {
			case *accept:
				m.value.jobSettings = recorded.roster.jobSettings
			case *decided:
				m.roster.jobSettings = recorded.roster.jobSettings
			}
			if err := e.Message(now, "b", encode(job, m)); err != nil {
				return // the roster now has another job's id
			}
			c.Commit(now, recorded.roster.number, recorded.roster.step, true)
			now = now.Add(time.Second)
			e.Tick(now)
			e.Status(now)
			c.Why(now)
		}
		c.Leave(now)
	})
}
