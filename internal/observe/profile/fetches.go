package profile

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// fetches is all that one node fetched under one name. Each list is in the order of time.
type fetches struct {
	name       string
	calls      []*trace.Record
	steps      []*trace.Record            // of its downloads
	deliveries map[string][]*trace.Record // by source
}

// fetches sorts the node's records of fetches by name.
func (n *node) fetches() (all []*fetches) {
	byName := map[string]*fetches{}
	for i := range n.Records {
		r := &n.Records[i]
		if !r.Kind.IsOfFetch() || r.Track < 0 || int(r.Track) >= len(n.Tracks) {
			continue
		}
		track := n.Tracks[r.Track].Weights
		if byName[track.Name] == nil {
			byName[track.Name] = &fetches{name: track.Name, deliveries: map[string][]*trace.Record{}}
		}
		byName[track.Name].add(track.Source, r)
	}

	for _, name := range slices.Sorted(maps.Keys(byName)) {
		f := byName[name]
		slices.SortStableFunc(f.calls, func(a, b *trace.Record) int { return cmp.Compare(a.Submitted, b.Submitted) })
		all = append(all, f)
	}
	return all
}

func (f *fetches) add(source string, r *trace.Record) {
	switch r.Kind {
	case trace.KindFetch:
		f.calls = append(f.calls, r)
	case trace.KindDownload:
		f.steps = append(f.steps, r)
	default:
		f.deliveries[source] = append(f.deliveries[source], r)
	}
}

// fetches writes a row for each call, one for each source, and a counter of the progress.
func (w *chrome) fetches(process int, f *fetches) {
	title := "fetch " + f.name
	rows := w.rows(process, title)
	for _, r := range f.calls {
		row := rows(r.Submitted, r.Ended)
		w.write(row.slice("fetch", "fetch", r.Submitted, r.Ended, f.args(r)))
		w.write(row.slice("fetch", "waiting for a version", r.Submitted, r.Started, nil))
		if r.Flags&trace.Started != 0 {
			w.write(row.slice("fetch", "receiving", r.Started, r.Ended, nil))
		}
	}

	for _, source := range slices.Sorted(maps.Keys(f.deliveries)) {
		w.deliveries(w.rows(process, title+" from "+source), source, f.deliveries[source])
	}

	for _, r := range f.steps {
		percent := 100 * float64(r.Number) / float64(max(r.Tag, 1))
		w.write(event{Phase: "C", Name: title + ": arrived", Process: process, Thread: process, At: micros(r.Ended), Args: fields{"percent": percent}})
	}
}

func (f *fetches) args(r *trace.Record) fields {
	args := fields{"name": f.name, "pid": r.Peer, "bytes": r.Bytes, "result": r.Code.String()}
	if r.Flags&trace.Unfinished != 0 {
		args["result"] = "unfinished"
	}
	if r.Flags&trace.Started != 0 {
		args["version"] = r.Seq
	}
	if r.Tag != 0 {
		args["newer_than"] = r.Tag
	}
	return args
}

// deliveries draws one slice for each stretch in which a source kept sending, and one for each in which it was awaited in vain.
func (w *chrome) deliveries(rows func(from, until time.Duration) thread, source string, records []*trace.Record) {
	for _, r := range joinStretches(records) {
		name := fmt.Sprint("version ", r.Seq)
		if r.Bytes == 0 {
			name = "nothing arrives"
		}
		args := fields{"source": source, "version": r.Seq, "bytes": r.Bytes}
		if r.Ended > r.Started {
			args["bytes_per_second"] = int64(float64(r.Bytes) / (r.Ended - r.Started).Seconds())
		}
		// A row takes a slice only after its last one has ended, and stretches touch.
		w.write(rows(r.Started+1, r.Ended).slice("delivery", name, r.Started, r.Ended, args))
	}
}

func joinStretches(records []*trace.Record) (joined []trace.Record) {
	latest := map[uint64]int{} // by version, since two can arrive at once
	for _, r := range records {
		i, known := latest[r.Seq]
		continues := known && joined[i].Ended == r.Started && (joined[i].Bytes == 0) == (r.Bytes == 0)
		if continues {
			joined[i].Ended = r.Ended
			joined[i].Bytes += r.Bytes
		} else {
			latest[r.Seq] = len(joined)
			joined = append(joined, *r)
		}
	}
	slices.SortStableFunc(joined, func(a, b trace.Record) int { return cmp.Compare(a.Started, b.Started) })
	return joined
}

// fetchSummaries starts with the node that spent longest receiving.
func (c *Capture) fetchSummaries() []proto.FetchSummary {
	all := []proto.FetchSummary{}
	for _, n := range c.nodes {
		for _, f := range n.fetches() {
			all = append(all, n.describeFetches(f))
		}
	}
	slices.SortStableFunc(all, func(a, b proto.FetchSummary) int { return cmp.Compare(b.ReceivingSeconds, a.ReceivingSeconds) })
	return all
}

func (n *node) describeFetches(f *fetches) proto.FetchSummary {
	s := proto.FetchSummary{Node: n.Node.Node, Name: f.name, Count: len(f.calls), Sources: []proto.FetchSource{}}
	var waiting, receiving []trace.Period
	for _, r := range f.calls {
		waiting = append(waiting, trace.Period{From: r.Submitted, Until: r.Started})
		if r.Flags&trace.Unfinished != 0 {
			s.Unfinished++
		} else if r.Code != proto.OK {
			s.Errors++
		}
	}
	for _, r := range f.steps {
		receiving = append(receiving, trace.Period{From: r.Started, Until: r.Ended})
		s.ReusedBytes += r.Bytes
	}
	s.WaitingSeconds = n.covered(waiting).Seconds()
	s.ReceivingSeconds = n.covered(receiving).Seconds()

	for _, node := range slices.Sorted(maps.Keys(f.deliveries)) {
		source := proto.FetchSource{Node: node}
		for _, r := range f.deliveries[node] {
			source.Bytes += r.Bytes
		}
		s.Bytes += source.Bytes
		s.Sources = append(s.Sources, source)
	}
	slices.SortStableFunc(s.Sources, func(a, b proto.FetchSource) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return s
}
