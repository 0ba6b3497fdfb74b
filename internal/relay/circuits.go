package relay

// essentialCircuits lets a pair have a control link, a data link each way, and one that replaces any of those.
const essentialCircuits = 4

// Circuits counts those that a relay carries. Half its room is kept for the first few of each pair of nodes,
// so that wide bundles cost later pairs some speed and never their connection.
type Circuits struct {
	// Limit is the most that may be open at once.
	Limit int

	open   int
	byPair map[pair]int
}

type pair struct{ first, second string }

func pairOf(a, b string) pair { return pair{min(a, b), max(a, b)} }

// Open counts one more circuit between two nodes, or reports false if there is no room for it.
func (c *Circuits) Open(a, b string) bool {
	p, room := pairOf(a, b), c.Limit
	if c.byPair[p] >= essentialCircuits {
		room /= 2
	}
	if c.open >= room {
		return false
	}

	if c.byPair == nil {
		c.byPair = map[pair]int{}
	}
	c.open++
	c.byPair[p]++
	return true
}

// Close undoes an Open that succeeded.
func (c *Circuits) Close(a, b string) {
	p := pairOf(a, b)
	c.open--
	c.byPair[p]--
	if c.byPair[p] == 0 {
		delete(c.byPair, p)
	}
}

// Len returns how many are open.
func (c *Circuits) Len() int { return c.open }
