package proto

import "p2pd/internal/wire"

// Resume takes up, on a new connection, the group that had the given number on the last.
// It has no answer. The client then posts again, in order, what has not ended and what it has kept.
type Resume struct {
	Group uint64
	GroupRecord
}

// GroupRecord is all that a client must remember of a rank for it to outlive the daemon.
type GroupRecord struct {
	Name, Token string
	Rank        int
	Nonce       []byte
	Roster

	Progress
	Peers []PeerRecord
	Gone  []Departure
}

// Progress is how far a rank has come in its group's collectives.
type Progress struct {
	// Ended is the number after which the client posts them again.
	Ended uint64
	// Written is the last that may have given output, and cannot be posted again.
	Written uint64
	// Stable is the highest that a Result has given.
	Stable uint64
}

// PeerRecord is the number of the last message that was matched from a rank, and of the last that a daemon which
// crashed may have offered to it.
type PeerRecord struct {
	Rank              int
	Matched, Doubtful uint64
}

// Departure is a rank that is no more. The Cause completes a sentence that starts with that rank.
type Departure struct {
	Rank    int
	Orderly bool
	Cause   string
	// Cut, which is between a client and its daemon alone, says that the rank is there but that messages with it have been cut off.
	Cut bool
}

// These are the fewest bytes that an item of a record's lists takes.
const peerRecordSize, departureSize = 20, 10

// Gone tells a client of a departure from one of its groups, for its record. With OwnRank, it confirms a Leave.
type Gone struct {
	Group uint64
	Departure
}

// OwnRank stands in Gone for the rank of the client that is told.
const OwnRank = -1

// Parting is the last frame of a daemon that will restart. Nothing that is pending has begun, but in the Unfinished groups.
// In the Doubtful ones, a send that is pending may have been delivered before the crash of another daemon.
type Parting struct {
	WaitMilliseconds     int64
	Unfinished, Doubtful []int64
}

func (f Resume) Append(to []byte) []byte {
	w := begin(to, KindResume).U64(f.Group).Text(f.Name).Text(f.Token).Int(f.Rank).Bytes(f.Nonce)
	w = f.write(w).U64(f.Ended).U64(f.Written).U64(f.Stable)

	w = w.Int(len(f.Peers))
	for _, peer := range f.Peers {
		w = w.Int(peer.Rank).U64(peer.Matched).U64(peer.Doubtful)
	}
	w = w.Int(len(f.Gone))
	for _, gone := range f.Gone {
		w = gone.write(w)
	}
	return finish(to, w)
}

func (f *Resume) Parse(r *wire.Reader) {
	f.Group = r.U64()
	f.GroupRecord = GroupRecord{
		Name: r.Text(), Token: r.Text(), Rank: r.Int(), Nonce: r.Bytes(), Roster: parseRoster(r),
		Progress: Progress{r.U64(), r.U64(), r.U64()},
	}
	for range r.Count(peerRecordSize) {
		f.Peers = append(f.Peers, PeerRecord{r.Int(), r.U64(), r.U64()})
	}
	for range r.Count(departureSize) {
		f.Gone = append(f.Gone, parseDeparture(r))
	}
}

func (d Departure) write(w wire.Writer) wire.Writer {
	return w.Int(d.Rank).Bool(d.Orderly).Text(d.Cause).Bool(d.Cut)
}

func parseDeparture(r *wire.Reader) Departure {
	return Departure{r.Int(), r.Bool(), r.Text(), r.Bool()}
}

func (f Gone) Append(to []byte) []byte { return finish(to, f.write(begin(to, KindGone).U64(f.Group))) }

func (f *Gone) Parse(r *wire.Reader) { *f = Gone{r.U64(), parseDeparture(r)} }

func (f Parting) Append(to []byte) []byte {
	return finish(to, begin(to, KindParting).I64(f.WaitMilliseconds).Sizes(f.Unfinished).Sizes(f.Doubtful))
}

func (f *Parting) Parse(r *wire.Reader) { *f = Parting{r.I64(), r.Sizes(), r.Sizes()} }
