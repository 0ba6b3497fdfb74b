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
// Text is the cause of a failure, or the JSON result of Join, Status or Bench.
type Done struct {
	Op   uint64
	Code Code
	Text string
}

// Matched pairs a receive with a message. If Inline is set, Data is all of it.
type Matched struct {
	Op         uint64
	Src        int
	Seq        uint64
	Size       int64
	Inline     bool
	Meta, Data []byte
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
	return finish(to, begin(to, KindDone).U64(f.Op).U8(uint8(f.Code)).Text(f.Text))
}

func (f *Done) Parse(r *wire.Reader) { *f = Done{r.U64(), Code(r.U8()), r.Text()} }

func (f Matched) Append(to []byte) []byte {
	return finish(to, begin(to, KindMatched).U64(f.Op).Int(f.Src).U64(f.Seq).I64(f.Size).Bool(f.Inline).Bytes(f.Meta).Bytes(f.Data))
}

func (f *Matched) Parse(r *wire.Reader) {
	*f = Matched{r.U64(), r.Int(), r.U64(), r.I64(), r.Bool(), r.Bytes(), r.Bytes()}
}

func (f Arrived) Append(to []byte) []byte { return finish(to, begin(to, KindArrived).U64(f.Op)) }

func (f *Arrived) Parse(r *wire.Reader) { *f = Arrived{r.U64()} }
