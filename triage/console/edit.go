package console

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"

	"github.com/tailrace-go/tailrace/triage"
)

type editPage struct {
	*letterPage
	Text, Problem string
	Hides         bool
}

// editForm checks a posted payload against the letter as pages show it. It returns nil while the letter is looked for.
func (c *Console) editForm(r *request) (page *editPage, err error) {
	letter, err := c.lookUp(r)
	if err != nil || letter.Letter == nil {
		return nil, err
	}
	page = &editPage{letterPage: letter}
	original := letter.Message.Payload
	if page.Text, err = c.editable(original); err != nil {
		return nil, invalid(err)
	}
	if page.Hides = bytes.Contains(original, []byte(triage.Redacted)); r.PostForm.Has("payload") {
		page.Text = r.PostForm.Get("payload")
		if err = checkJSON(page.Text, original); err == nil {
			_, err = c.edited(page.Text, original)
		}
		page.Problem = explain(err)
	}
	return page, nil
}

func (c *Console) edit(r *request) error {
	page, err := c.editForm(r)
	if err != nil {
		return err
	} else if page == nil {
		return c.loading(r, "Looking for the letter")
	}
	return c.render(r, "edit", page)
}

// editable returns a payload as it goes into the form. JSON without spaces is indented, which edited undoes.
func (c *Console) editable(payload []byte) (string, error) {
	switch breaks := bytes.Count(payload, []byte("\r\n")); {
	case !isText(payload):
		return "", errors.New("the payload is binary, which a form would damage; edit it with the tailrace command")
	case len(payload) > longestEdit:
		return "", errors.New("the payload is larger than the form's limit of 1 MiB; edit it with the tailrace command")
	case bytes.Count(payload, []byte("\r")) != breaks || breaks > 0 && bytes.Count(payload, []byte("\n")) != breaks:
		return "", errors.New("the payload mixes kinds of line break, which a form would change; edit it with the tailrace command")
	}
	text, err := c.config.Redaction.Editable(payload)
	if err == nil && isCompactJSON(payload) && len(text) <= shownText {
		return indent(text), nil
	}
	return string(text), err
}

// edited returns the payload that a form's text stands for. Browsers send every line break as CRLF.
func (c *Console) edited(text string, original []byte) ([]byte, error) {
	if _, err := c.editable(original); err != nil {
		return nil, err
	}
	if !bytes.Contains(original, []byte("\r\n")) {
		text = strings.ReplaceAll(text, "\r\n", "\n")
	}
	var compact bytes.Buffer
	if isCompactJSON(original) && json.Compact(&compact, []byte(text)) == nil {
		text = compact.String()
	}
	return c.config.Redaction.Restore([]byte(text), original)
}

func isCompactJSON(payload []byte) bool {
	var compact bytes.Buffer
	return json.Compact(&compact, payload) == nil && compact.Len() == len(payload)
}

// checkJSON refuses an edit that would turn a JSON payload into something else.
func checkJSON(text string, original []byte) error {
	const mark = "\uFEFF"
	if !json.Valid(bytes.TrimPrefix(original, []byte(mark))) {
		return nil
	}
	text = strings.TrimPrefix(text, mark)
	err := json.Unmarshal([]byte(text), new(json.RawMessage))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return errors.New("the payload is no longer JSON, on line " + count(1+strings.Count(text[:syntax.Offset], "\n")) + ": " + syntax.Error())
	}
	return err
}
