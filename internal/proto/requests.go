package proto

import "p2pd/internal/wire"

// Hello opens a connection. The client's lifeline may come with it.
type Hello struct {
	Magic                  string
	MinVersion, MaxVersion int
}

// Use is what a mapped region is for.
type Use uint8

// The uses. Each direction has staging of its own, so that sends cannot starve receives.
const (
	UseTensors Use = iota
	UseSendStaging
	UseRecvStaging
	UseWork
	UseBounce // the client copies whole payloads into it and out of it, unasked
	UseBank   // small work areas, end to end
)

// Map shares the memfd that comes with it.
type Map struct {
	Region uint64
	Size   int64
	Use    Use
}

// Unmap withdraws a region that no operation is using.
type Unmap struct{ Region uint64 }

// Join claims a rank. Its Op names the group in later frames.
type Join struct {
	Op          uint64
	Rank, Size  int
	Nonce       []byte
	Name, Token string
}

// Leave gives a rank up.
type Leave struct{ Group uint64 }

// Where is how a payload's bytes pass between client and daemon.
type Where uint8

// The ways. Each end of a transfer chooses its own.
const (
	Inline Where = iota
	Staged
	Shared
)

// Place locates a payload. Region and Offset are for Shared.
type Place struct {
	Where  Where
	Region uint64
	Offset int64
}

// Send offers a message. The client numbers its messages to each rank with Seq. Meta is opaque to the daemon.
type Send struct {
	Op, Group  uint64
	Dst        int
	Tag        int64
	Seq        uint64
	Size       int64
	Place      Place
	Meta, Data []byte
	// Floor says that all sends to Dst below it have ended in this client.
	Floor uint64
}

// Recv asks for the next message from Src with Tag.
// Unless Place is Inline, it names the memory for a message of exactly this Size and Meta, which then needs no Accept.
type Recv struct {
	Op, Group uint64
	Src       int
	Tag       int64
	Size      int64
	Place     Place
	Meta      []byte
	// Seq, unless it is 0, is the message that the receive had matched when a daemon ended. It takes no other.
	Seq uint64
}

// Accept answers Matched with where the bytes should go.
type Accept struct {
	Op    uint64
	Place Place
}

// Delivered says that the receiving client has every byte. It completes both the receive and the send.
type Delivered struct{ Op uint64 }

// Cancel asks for an operation to end with Code: Cancelled, TimedOut, Mismatch or Failed.
type Cancel struct {
	Op     uint64
	Code   Code
	Reason string
}

// Status asks for the state of the daemon and of its cluster's groups, or of only the named group unless that is empty.
type Status struct {
	Op    uint64
	Group string
	// Local leaves the cluster out.
	Local bool
}

// Bench asks the daemon to measure its links to a node.
type Bench struct {
	Op           uint64
	Milliseconds int
	Node         string
}

// Meet asks a private daemon to join a node.
type Meet struct {
	Op        uint64
	Node      string
	Addresses string // for gossip, each IP:PORT, with spaces between
}

func (f Hello) Append(to []byte) []byte {
	return finish(to, begin(to, KindHello).Text(f.Magic).Int(f.MinVersion).Int(f.MaxVersion))
}

func (f *Hello) Parse(r *wire.Reader) { *f = Hello{r.Text(), r.Int(), r.Int()} }

func (f Map) Append(to []byte) []byte {
	return finish(to, begin(to, KindMap).U64(f.Region).I64(f.Size).U8(uint8(f.Use)))
}

func (f *Map) Parse(r *wire.Reader) { *f = Map{r.U64(), r.I64(), Use(r.U8())} }

func (f Unmap) Append(to []byte) []byte { return finish(to, begin(to, KindUnmap).U64(f.Region)) }

func (f *Unmap) Parse(r *wire.Reader) { *f = Unmap{r.U64()} }

func (f Join) Append(to []byte) []byte {
	return finish(to, begin(to, KindJoin).U64(f.Op).Int(f.Rank).Int(f.Size).Bytes(f.Nonce).Text(f.Name).Text(f.Token))
}

func (f *Join) Parse(r *wire.Reader) {
	*f = Join{r.U64(), r.Int(), r.Int(), r.Bytes(), r.Text(), r.Text()}
}

func (f Leave) Append(to []byte) []byte { return finish(to, begin(to, KindLeave).U64(f.Group)) }

func (f *Leave) Parse(r *wire.Reader) { *f = Leave{r.U64()} }

func (p Place) append(w wire.Writer) wire.Writer {
	return w.U8(uint8(p.Where)).U64(p.Region).I64(p.Offset)
}

func parsePlace(r *wire.Reader) Place { return Place{Where(r.U8()), r.U64(), r.I64()} }

func (f Send) Append(to []byte) []byte {
	w := begin(to, KindSend).U64(f.Op).U64(f.Group).Int(f.Dst).I64(f.Tag).U64(f.Seq).I64(f.Size)
	return finish(to, f.Place.append(w).Bytes(f.Meta).Bytes(f.Data).U64(f.Floor))
}

func (f *Send) Parse(r *wire.Reader) {
	*f = Send{r.U64(), r.U64(), r.Int(), r.I64(), r.U64(), r.I64(), parsePlace(r), r.Bytes(), r.Bytes(), r.U64()}
}

func (f Recv) Append(to []byte) []byte {
	w := begin(to, KindRecv).U64(f.Op).U64(f.Group).Int(f.Src).I64(f.Tag).I64(f.Size)
	return finish(to, f.Place.append(w).Bytes(f.Meta).U64(f.Seq))
}

func (f *Recv) Parse(r *wire.Reader) {
	*f = Recv{r.U64(), r.U64(), r.Int(), r.I64(), r.I64(), parsePlace(r), r.Bytes(), r.U64()}
}

func (f Accept) Append(to []byte) []byte {
	return finish(to, f.Place.append(begin(to, KindAccept).U64(f.Op)))
}

func (f *Accept) Parse(r *wire.Reader) { *f = Accept{r.U64(), parsePlace(r)} }

func (f Delivered) Append(to []byte) []byte { return finish(to, begin(to, KindDelivered).U64(f.Op)) }

func (f *Delivered) Parse(r *wire.Reader) { *f = Delivered{r.U64()} }

func (f Cancel) Append(to []byte) []byte {
	return finish(to, begin(to, KindCancel).U64(f.Op).U8(uint8(f.Code)).Text(f.Reason))
}

func (f *Cancel) Parse(r *wire.Reader) { *f = Cancel{r.U64(), Code(r.U8()), r.Text()} }

func (f Status) Append(to []byte) []byte {
	return finish(to, begin(to, KindStatus).U64(f.Op).Text(f.Group).Bool(f.Local))
}

func (f *Status) Parse(r *wire.Reader) { *f = Status{r.U64(), r.Text(), r.Bool()} }

func (f Bench) Append(to []byte) []byte {
	return finish(to, begin(to, KindBench).U64(f.Op).Int(f.Milliseconds).Text(f.Node))
}

func (f *Bench) Parse(r *wire.Reader) { *f = Bench{r.U64(), r.Int(), r.Text()} }

func (f Meet) Append(to []byte) []byte {
	return finish(to, begin(to, KindMeet).U64(f.Op).Text(f.Node).Text(f.Addresses))
}

func (f *Meet) Parse(r *wire.Reader) { *f = Meet{r.U64(), r.Text(), r.Text()} }

// Observe says that the client only watches, so that it does not keep a job's own daemon running.
type Observe struct{ Only bool }

func (f Observe) Append(to []byte) []byte { return finish(to, begin(to, KindObserve).Bool(f.Only)) }

func (f *Observe) Parse(r *wire.Reader) { *f = Observe{r.Bool()} }
