package profile

import "time"

// arrowKey names a message, or one copy of a chunk.
//
// A chunk's flow and index are unique from one node to another, whichever of them numbered the flow.
// But a chunk that was refused is sent again under the same name, so a key may have several departures.
type arrowKey struct {
	epoch, number, seq uint64
	src, dst           int
	from, to           string
}

// anchor is the slice at one end of an arrow.
type anchor struct {
	thread
	from, until time.Duration
}

type departure struct {
	anchor
	// began may be earlier than the slice, which is drawn only from when the chunk was the oldest on its link.
	began time.Duration
}

type arrival struct {
	anchor
	name string
	key  arrowKey
}

// arrows collects both ends of the arrows, in any order.
type arrows struct {
	departures map[arrowKey][]departure
	arrivals   []arrival
}

func (a *arrows) depart(key arrowKey, at anchor, began time.Duration) {
	a.departures[key] = append(a.departures[key], departure{at, began})
}

func (a *arrows) arrive(name string, key arrowKey, at anchor) {
	a.arrivals = append(a.arrivals, arrival{at, name, key})
}

// origin returns the last departure that began before an arrival ended, if there is one.
func (a *arrows) origin(head arrival) (tail departure, found bool) {
	for _, d := range a.departures[head.key] {
		if d.began < head.until && (!found || d.began > tail.began) {
			tail, found = d, true
		}
	}
	return tail, found
}

// drawArrows leads from just inside each sender's slice to just inside the end of the receiver's, unless that would be back in time.
func (w *chrome) drawArrows() {
	const inset = 10 * time.Nanosecond // more than a reader loses by rounding
	for _, head := range w.arrows.arrivals {
		tail, found := w.arrows.origin(head)
		from, until := tail.from+inset, head.until-inset
		withinSlices := from < tail.until && until > head.from
		if !found || !withinSlices || from >= until {
			continue
		}

		w.lastID++
		w.write(event{Phase: "s", Category: "p2pd", Name: head.name, Process: tail.process, Thread: tail.id, At: micros(from), ID: w.lastID})
		w.write(event{Phase: "f", Category: "p2pd", Name: head.name, Process: head.process, Thread: head.id, At: micros(until), ID: w.lastID, Binding: "e"})
	}
}
