import pytest

from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.places import relation

URL = "jdbc:postgresql://127.0.0.1:5432/crm"


@pytest.mark.parametrize(
    ("url", "read", "same"),
    [
        (URL, {"dbtable": 'public."Customers"'}, True),
        (URL, {"query": "SELECT * FROM customers WHERE x"}, True),
        (URL, {"dbtable": "(select id from customers_2024) t"}, False),
        (URL, {"dbtable": "customers.scores"}, False),
        ("jdbc:postgresql://localhost/crm?ssl=false", {"dbtable": "customers"}, True),
        ("jdbc:postgresql://127.0.0.1:5433/crm", {"dbtable": "customers"}, False),
        ("jdbc:postgresql://127.0.0.1:5432/archive", {"dbtable": "customers"}, False),
    ],
)
def test_a_database_table_is_known_however_it_is_named(url, read, same):
    output = Location("output", URL, None, {"dbtable": "customers"})
    assert relation(output, Location("input", url, None, read)) == ("is" if same else None)


@pytest.mark.parametrize(
    ("output", "read", "expected"),
    [
        ("s3a://bucket/a/", "s3://Bucket/b/../a", "is"),
        ("hdfs://names:8020/a", "hdfs://names/a/b", "holds"),
        ("hdfs://names/a/2024/out", "hdfs://names/a/202?", "is inside"),
        ("hdfs://names/a", "hdfs://other/a", None),
        ("hdfs://names/a", "hdfs://names/ab", None),
        ("hdfs://names/a", "/a", None),
        ("file:///no/such/a", "/no/such/./a", "is"),
    ],
)
def test_urls_are_compared_by_where_they_lead(output, read, expected):
    assert relation(Location("output", output), Location("input", read)) == expected
