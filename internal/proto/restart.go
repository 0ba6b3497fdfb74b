package proto

import "p2pd/internal/wire"

// Resume takes up, on a new connection, the group that had the given number on the last. State is a GroupRecord as JSON.
// It has no answer. The client then posts again, in order, what has not ended.
type Resume struct {
	Group uint64
	State string
}

// GroupRecord is all that a client must remember of a rank for it to outlive the daemon.
type GroupRecord struct {
	JoinResult
	Name  string `json:"name"`
	Token string `json:"token"`
	Rank  int    `json:"rank"`
	Nonce []byte `json:"nonce"`

	// Ended is the number up to which the daemon had ended all collectives. Written is the last that may have given output.
	Ended   uint64       `json:"ended"`
	Written uint64       `json:"written"`
	Peers   []PeerRecord `json:"peers"`
	Gone    []Departure  `json:"gone"`
	// Left says that the client has closed the group, which no daemon has confirmed.
	Left bool `json:"left,omitempty"`
}

// PeerRecord is the number of the last message that was matched from a rank, and of the last that a daemon which
// crashed may have offered to it.
type PeerRecord struct {
	Rank     int    `json:"rank"`
	Matched  uint64 `json:"matched"`
	Doubtful uint64 `json:"doubtful"`
}

// Departure is a rank that is no more. The Cause completes a sentence that starts with that rank.
type Departure struct {
	Rank    int    `json:"rank"`
	Orderly bool   `json:"orderly"`
	Cause   string `json:"cause"`
	// Cut, which is between a client and its daemon alone, says that the rank is there but that messages with it have been cut off.
	Cut bool `json:"cut,omitempty"`
}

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
	return finish(to, begin(to, KindResume).U64(f.Group).Text(f.State))
}

func (f *Resume) Parse(r *wire.Reader) { *f = Resume{r.U64(), r.Text()} }

func (f Gone) Append(to []byte) []byte {
	return finish(to, begin(to, KindGone).U64(f.Group).Int(f.Rank).Bool(f.Orderly).Text(f.Cause).Bool(f.Cut))
}

func (f *Gone) Parse(r *wire.Reader) {
	*f = Gone{r.U64(), Departure{r.Int(), r.Bool(), r.Text(), r.Bool()}}
}

func (f Parting) Append(to []byte) []byte {
	return finish(to, begin(to, KindParting).I64(f.WaitMilliseconds).Sizes(f.Unfinished).Sizes(f.Doubtful))
}

func (f *Parting) Parse(r *wire.Reader) { *f = Parting{r.I64(), r.Sizes(), r.Sizes()} }
