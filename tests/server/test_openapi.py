from html.parser import HTMLParser

from skipstone.server.app import ROUTES
from skipstone.server.openapi import describe
from skipstone.server.openapi_page import render


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links |= {value for name, value in attrs if name in ("href", "src")}

    def handle_data(self, data):
        self.text += data


def test_every_route_is_described_and_its_example_works(serve_fake):
    server = serve_fake(max_model_len=2048, script=[256])
    paths = server.http.get("/openapi.json").json()["paths"]
    assert paths.keys() == {route.path_format for route in ROUTES}
    for path, methods in paths.items():
        for operation in methods.values():
            assert operation["summary"], path
            if body := operation.get("requestBody"):
                example = body["content"]["application/json"]["example"]
                assert server.http.post(path, json=example).status_code == 200, path


def test_the_page_shows_every_field_and_loads_nothing(serve_fake):
    page = Page(serve_fake().http.get("/docs").text)
    for route in ROUTES:
        assert f"{route.method} {route.path_format}" in page.text
        assert all(name in page.text for name in getattr(route.body, "__struct_fields__", ()))
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert {link for link in page.links if not link.startswith("#")} == {"openapi.json"}


def test_markup_in_a_description_stays_text():
    document = describe(ROUTES)
    document["paths"]["/health"]["get"]["summary"] = "<script>`<img>`"
    assert "<script><img>" in Page(render(document)).text
