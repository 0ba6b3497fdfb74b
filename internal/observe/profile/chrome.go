package profile

import (
	"fmt"
	"io"
	"slices"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// TraceFile is the name of the trace for Perfetto.
const TraceFile = "p2pd.trace.json"

// firstProcess is above every id that Linux gives, so no thread of a merged trace is taken for one of these.
const firstProcess = 1 << 23

// origins is what a trace says about its nodes, so that Merge can put other traces from them on its clock.
type origins struct {
	Version int          `json:"version"`
	Nodes   []nodeOrigin `json:"nodes"`
}

type nodeOrigin struct {
	proto.RecordingStatus
	Host  string `json:"host,omitempty"`
	Ranks []int  `json:"ranks,omitempty"`
	// Ahead is by how much its time of day is ahead of the trace's.
	Ahead time.Duration `json:"ahead_nanoseconds"`
}

// chrome is a trace that is being written. Each node is a process.
type chrome struct {
	*traceWriter
	lastID int
	arrows arrows
}

// WriteChrome writes one trace of all the nodes.
func (c *Capture) WriteChrome(out io.Writer) error {
	w := chrome{lastID: firstProcess, arrows: arrows{departures: map[arrowKey][]departure{}}}
	w.traceWriter = beginTrace(out, fields{"displayTimeUnit": "ms", "baseTimeNanoseconds": c.origin.UnixNano(), "p2pd": c.origins()})
	for _, n := range c.nodes {
		w.lastID++
		process := w.lastID
		w.write(thread{process, process}.metadata("process_name", fields{"name": "p2pd on " + n.Node.Node}))
		periods := w.thread(process, "recording")
		for _, p := range n.Periods {
			w.write(periods.slice("recording", "recording", p.From, p.Until, fields{"dropped": n.Cut.Dropped}))
		}
		for _, s := range n.streams {
			w.stream(process, s)
		}
		for _, end := range n.connections {
			w.connection(process, end)
		}
		for _, f := range n.fetches() {
			w.fetches(process, f)
		}
		rows := w.rows(process, "reductions")
		for _, r := range n.reductions {
			w.write(rows(r.Started, r.Ended).slice("reduction", "reduce", r.Started, r.Ended, fields{"operation": r.Operation.String(), "number": r.Seq, "bytes": r.Bytes}))
		}
		for _, b := range n.backlogs() {
			w.counter(process, "queue: any link to "+b.peer, b.changes)
		}
		for _, l := range n.out {
			name := fmt.Sprintf("link %d to %s (%s, %s)", l.Tag, l.Peer, l.Transport, l.Interface)
			w.link(w.thread(process, name), l, arrowKey{from: n.Node.Node, to: l.Peer})
			w.counter(process, "queue: "+name, queueOf(l.chunks))
		}
		for _, l := range n.in {
			w.link(w.thread(process, fmt.Sprintf("link %d from %s (%s)", l.Tag, l.Peer, l.Transport)), l, arrowKey{from: l.Peer, to: n.Node.Node})
		}
		for _, p := range n.programs {
			w.program(n.Node.Node, p)
		}
	}
	w.drawArrows()
	return w.close()
}

func (c *Capture) origins() origins {
	all := origins{Version: 1}
	for _, status := range c.statuses {
		if status.Error != "" {
			all.Nodes = append(all.Nodes, nodeOrigin{RecordingStatus: status})
		}
	}
	for _, n := range c.nodes {
		o := nodeOrigin{RecordingStatus: n.RecordingStatus, Host: n.Host, Ahead: n.Wall.Sub(c.origin.Add(n.At))}
		for _, s := range n.streams {
			o.Ranks = append(o.Ranks, s.htaRank)
		}
		for _, end := range n.connections {
			if end.Rank >= 0 {
				o.Ranks = append(o.Ranks, end.Rank)
			}
		}
		slices.Sort(o.Ranks)
		o.Ranks = slices.Compact(o.Ranks)
		all.Nodes = append(all.Nodes, o)
	}
	return all
}

func (w *chrome) thread(process int, name string) thread {
	w.lastID++
	t := thread{process, w.lastID}
	w.write(t.metadata("thread_name", fields{"name": name}))
	w.write(t.metadata("thread_sort_index", fields{"sort_index": t.id - process}))
	return t
}

// rows finds a thread for each of some slices, given by their starts, since slices on one thread must not overlap.
func (w *chrome) rows(process int, name string) func(from, until time.Duration) thread {
	// Looking at every row would take quadratic time in a deep queue, where the row that was used longest ago is free first.
	const searched = 16
	var top, deep []anchor
	return func(from, until time.Duration) thread {
		if i := slices.IndexFunc(top, func(row anchor) bool { return row.until < from }); i >= 0 {
			top[i].until = until
			return top[i].thread
		}
		row := anchor{until: until}
		if len(deep) > 0 && deep[0].until < from {
			row.thread, deep = deep[0].thread, deep[1:]
		} else {
			row.thread = w.thread(process, name)
		}
		if len(top) < searched {
			top = append(top, row)
		} else {
			deep = append(deep, row)
		}
		return row.thread
	}
}

func (w *chrome) stream(process int, s *stream) {
	name := fmt.Sprintf("rank %d of %s", s.Rank, s.Group)
	rows := w.rows(process, name)
	for _, r := range s.operations {
		row := rows(r.Submitted, r.Ended)
		w.write(row.slice("operation", r.Operation.String(), r.Submitted, r.Ended, s.args(r)))
		if r.Started > r.Submitted {
			w.write(row.slice("queued", "queued", r.Submitted, r.Started, nil))
		}
		if r.Flags&trace.Started != 0 {
			w.write(row.slice("transfer", "transfer", r.Started, r.Ended, nil))
		}
		at := anchor{row, r.Started, r.Ended}
		switch {
		case r.Operation == trace.Send && succeeded(r):
			w.arrows.depart(arrowKey{epoch: s.Epoch, seq: r.Seq, src: s.Rank, dst: r.Peer}, at, r.Started)
		case r.Operation == trace.Recv && succeeded(r):
			w.arrows.arrive("message", arrowKey{epoch: s.Epoch, seq: r.Seq, src: r.Peer, dst: s.Rank}, at)
		}
	}
	w.counter(process, "queue: "+name, queueOf(s.operations))
}

// link draws a chunk from when it was the oldest on its link, though it may have been written before that.
func (w *chrome) link(row thread, l *link, key arrowKey) {
	var reached time.Duration
	for _, r := range l.chunks {
		if r.Flags&trace.Started == 0 {
			continue
		}
		name, from := "chunk", max(r.Started, reached)
		reached = max(from, r.Ended)
		switch {
		case r.Flags&trace.Resent != 0:
			name = "resent chunk"
		case r.Flags&trace.Wasted != 0:
			name = "unused chunk"
		}
		w.write(row.slice("chunk", name, from, reached, fields{"transfer": fmt.Sprint(r.Number), "index": r.Seq, "bytes": r.Bytes, "copy": r.Peer}))
		key.number, key.seq, key.src = r.Number, r.Seq, r.Peer
		if r.Kind == trace.KindChunkOut {
			w.arrows.depart(key, anchor{row, from, reached}, r.Started)
		} else {
			w.arrows.arrive("chunk", key, anchor{row, from, reached})
		}
	}
}

func (w *chrome) counter(process int, name string, changes []change) {
	for _, c := range changes {
		w.write(event{Phase: "C", Name: name, Process: process, Thread: process, At: micros(c.at), Args: fields{"length": c.length}})
	}
}
