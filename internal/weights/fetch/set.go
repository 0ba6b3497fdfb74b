package fetch

// Set is a set of pieces, a bit each. It grows as needed.
type Set []byte

func (s Set) has(piece int) bool { return piece/8 < len(s) && s[piece/8]&(1<<(piece%8)) != 0 }

func (s Set) hasAll(other Set) bool {
	for piece := range 8 * len(other) {
		if other.has(piece) && !s.has(piece) {
			return false
		}
	}
	return true
}

func (s *Set) add(piece int) {
	if short := piece/8 + 1 - len(*s); short > 0 {
		*s = append(*s, make(Set, short)...)
	}
	(*s)[piece/8] |= 1 << (piece % 8)
}

func (s Set) remove(piece int) {
	if s.has(piece) {
		s[piece/8] &^= 1 << (piece % 8)
	}
}
