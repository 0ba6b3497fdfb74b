package proto

import "p2pd/internal/wire"

// Welcome answers Hello. Regions is how many the client may have mapped for tensors at once.
type Welcome struct {
	Version int
	Node    string
	Regions int
	// GraceMilliseconds is for how long the client should try to connect again if the daemon dies.
	GraceMilliseconds int64
}

// Fatal says why the daemon is closing the connection.
type Fatal struct{ Reason string }

// Done ends an operation; the daemon has let go of its memory.
// Text is the cause of a failure, or the JSON result of a question such as Status.
type Done struct {
	Op   uint64
	Code Code
	Text string
	// Culprit is in the frame only if the operation has failed.
	Culprit Culprit
}

// Joined ends a Join that has succeeded.
type Joined struct {
	Op uint64
	Roster
}

// Roster is a group as it has formed.
type Roster struct {
	Epoch, Attempt uint64
	Nodes, Sites   []string // by rank; a node with no --site has an empty one
}

// How is the way in which the bytes of a matched message come.
type How uint8

// The ways.
const (
	AwaitsAccept How = iota // the client must say where they go
	DataInline              // they are in the frame
	Started                 // they are on their way to the memory that the receive named
)

// Matched pairs a receive with a message. Meta is empty if that has Started, since it is the receive's own.
type Matched struct {
	Op         uint64
	Src        int
	Seq        uint64
	Size       int64
	How        How
	Meta, Data []byte
	// Floor is that of the Send.
	Floor uint64
}

// Arrived says that every byte of a receive has been handed over, and that the daemon has let go of its memory.
type Arrived struct{ Op uint64 }

func (f Welcome) Append(to []byte) []byte {
	return finish(to, begin(to, KindWelcome).Int(f.Version).Text(f.Node).Int(f.Regions).I64(f.GraceMilliseconds))
}

func (f *Welcome) Parse(r *wire.Reader) { *f = Welcome{r.Int(), r.Text(), r.Int(), r.I64()} }

func (f Fatal) Append(to []byte) []byte { return finish(to, begin(to, KindFatal).Text(f.Reason)) }

func (f *Fatal) Parse(r *wire.Reader) { *f = Fatal{r.Text()} }

func (f Done) Append(to []byte) []byte {
	w := begin(to, KindDone).U64(f.Op).U8(uint8(f.Code)).Text(f.Text)
	if f.Code != OK {
		w = f.Culprit.Write(w)
	}
	return finish(to, w)
}

func (f *Done) Parse(r *wire.Reader) {
	*f = Done{Op: r.U64(), Code: Code(r.U8()), Text: r.Text()}
	if f.Code != OK {
		f.Culprit = ReadCulprit(r)
	}
}

func (f Joined) Append(to []byte) []byte {
	return finish(to, f.write(begin(to, KindJoined).U64(f.Op)))
}

func (f *Joined) Parse(r *wire.Reader) { *f = Joined{r.U64(), parseRoster(r)} }

func (roster Roster) write(w wire.Writer) wire.Writer {
	w = w.U64(roster.Epoch).U64(roster.Attempt).Int(len(roster.Nodes))
	for rank, node := range roster.Nodes {
		w = w.Text(node).Text(roster.Sites[rank])
	}
	return w
}

func parseRoster(r *wire.Reader) Roster {
	roster := Roster{Epoch: r.U64(), Attempt: r.U64()}
	for range r.Count(2 * lengthSize) {
		roster.Nodes = append(roster.Nodes, r.Text())
		roster.Sites = append(roster.Sites, r.Text())
	}
	return roster
}

func (f Matched) Append(to []byte) []byte {
	w := begin(to, KindMatched).U64(f.Op).Int(f.Src).U64(f.Seq).I64(f.Size).U8(uint8(f.How))
	return finish(to, w.Bytes(f.Meta).Bytes(f.Data).U64(f.Floor))
}

func (f *Matched) Parse(r *wire.Reader) {
	*f = Matched{r.U64(), r.Int(), r.U64(), r.I64(), How(r.U8()), r.Bytes(), r.Bytes(), r.U64()}
}

func (f Arrived) Append(to []byte) []byte { return finish(to, begin(to, KindArrived).U64(f.Op)) }

func (f *Arrived) Parse(r *wire.Reader) { *f = Arrived{r.U64()} }
